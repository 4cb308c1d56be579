"""Allowed origins, as people write them."""

import pytest

from tokenroom import SetupError
from tokenroom_gateway.origins import origin_pattern


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("*", "null https://a.test app://x", ""),
        ('"*"', "https://a.test", ""),
        ("null", "null", "https://null"),
        ("chrome-extension://*", "chrome-extension://abc", "moz-extension://abc https://abc"),
        ("safari-web-extension://*", "safari-web-extension://3F2A-B1", "null"),
        ("file://*", "file://", "null"),
        ("app:", "app://", "app://x"),
        ("vscode-webview://*", "vscode-webview://1a+b", "vscode-file://a"),
        ("app://obsidian.md*", "app://obsidian.md", "app://obsidian.md.a.test"),
        ("http://localhost:*", "http://localhost http://localhost:3", "https://localhost:3"),
        ("http://localhost*", "http://localhost:3000", "http://localhost.a.test"),
        ("http://localhost:30*", "http://localhost:3000", "http://localhost:4000"),
        ("http://[::1]:*", "http://[::1]:8", "http://[::2]:8"),
        ("http://*", "http://a.test:81 http://[::1]", "https://a.test"),
        ("*://a.test", "https://a.test tauri://a.test", "https://b.a.test"),
        ("http://192.168.*", "http://192.168.1.5:80", "http://192.168.a.test"),
        ("192.168.1.*:3000", "https://192.168.1.5:3000", "http://192.168.1.5"),
        ("https://*.a.test", "https://b.a.test https://c.b.a.test", "https://ba.test"),
        ("*a.test", "https://a.test http://b.a.test", "https://ba.test"),
        ("HTTPS://App.Test/", "https://app.test", "http://app.test https://app.test:1"),
        ("https://a.test/*", "https://a.test", "https://a.test.b.test https://aXtest"),
        ("https://a.test:443", "https://a.test", "https://a.test:4430"),
        ("http://a.test:443", "http://a.test:443", "http://a.test"),
        ("a.test", "http://a.test https://a.test", "http://a.test:81 app://a.test"),
        ("localhost", "http://localhost:5173", "http://a.test"),
        ("localhost:3000", "http://localhost:3000", "http://localhost:3001"),
        ("https://bücher.test", "https://xn--bcher-kva.test", "https://bucher.test"),
    ],
)
def test_an_entry_allows_what_its_writer_meant_and_no_more(entry, allowed, refused):
    matches = origin_pattern([entry, "https://other.test"]).fullmatch
    assert [*filter(matches, f"{allowed} {refused}".split())] == allowed.split()


@pytest.mark.parametrize(
    "entry",
    ["https://a.test/chat", "http://a http://b", "http://", "a:99999", "http://u@a", "*.*.*.a"],
)
def test_an_entry_that_cannot_work_is_named(entry):
    with pytest.raises(SetupError, match="TOKENROOM_ALLOWED_ORIGINS") as refused:
        origin_pattern([entry])
    assert repr(entry) in refused.value.message
