"""The filter that keeps an Upgrade header from uvicorn's parser."""

import pytest

from tokenroom_gateway.upgrades import UpgradeFilter

BODY = b"x\r\nUpgrade: stays\r\n\r\n"
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


def pipeline(name):
    offer = b"Connection: Upgrade\r\n%b: h2c\r\nEmpty:\r\n%b: other\r\n" % (name, name)
    post = b"POST /a HTTP/1.1\r\n"
    requests = [post + SIZED, post + offer + SIZED, post + offer + CHUNKED]
    return b"".join([*requests, b"GET / HTTP/1.1\r\n" + offer + b"\r\n", post + SIZED])


def test_only_the_header_changes_wherever_the_packets_end():
    sent = pipeline(b"UPGRADE")
    for size in range(1, len(sent) + 1):
        feed = UpgradeFilter().feed
        passed = [feed(sent[start : start + size]) for start in range(0, len(sent), size)]
        assert b"".join(passed) == pipeline(b"x-declined-upgrade"), size


@pytest.mark.parametrize("sent", [b"\x16\x03\x01 no HTTP", b"CONNECT a:1 HTTP/1.1\r\n\r\nrest"])
def test_what_is_no_request_for_us_is_left_to_the_server(sent):
    assert UpgradeFilter().feed(sent) == sent


def test_an_endless_head_is_not_held_for_ever():
    feed = UpgradeFilter().feed
    assert feed(b"GET / HTTP/1.1\r\n") == b""
    assert any(feed(b"A: %b\r\n" % (b"a" * 60_000)) for _ in range(20))
