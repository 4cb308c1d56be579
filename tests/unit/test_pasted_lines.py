import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenroom_common.invitation_line import InvitationLine
from tokenroom_protocol.errors import SetupError
from tokenroom_relay.forwarding.via_line import ViaLine

LINES = [
    InvitationLine(urls=["wss://hub.example.org:8444"], secret="s" * 32, keys=["k" * 43]),
    ViaLine(hosts=["server.example.org"], port=8444, fingerprint="f" * 64, secret="s" * 32),
]


@pytest.mark.parametrize("line", LINES)
@given(data=st.data())
def test_a_mistyped_line_is_refused_or_means_the_same(line, data):
    text = line.text
    at = data.draw(st.integers(0, len(text) - 1))
    typed = data.draw(st.text(string.ascii_letters + string.digits + "-_ ", max_size=2))
    try:
        parsed = type(line).parse(text[:at] + typed + text[at + 1 :])
    except SetupError as error:
        assert "s" * 16 not in error.message
    else:
        assert parsed == line


def test_each_kind_of_line_is_refused_in_place_of_the_other():
    for line, other in (LINES, reversed(LINES)):
        with pytest.raises(SetupError, match="That is not"):
            type(other).parse(line.text)
