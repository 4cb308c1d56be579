"""Which values count as a natural number on the wire."""

import pytest

from tokenroom import BadRequestError
from tokenroom_protocol.work.base import Usage


@pytest.mark.parametrize("value", [0, 3, 3.0, 2**53 - 1])
def test_a_whole_number_is_read_exactly(value):
    tokens = Usage.from_payload({"prompt_tokens": value}).to_payload()["prompt_tokens"]
    assert (type(tokens), tokens) == (int, value)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        *((value, "a valid integer") for value in (3.5, "3", True, [], float("nan"))),
        (-1, "greater than or equal to 0"),
        (2**53 + 1, "less than 9007199254740992"),
    ],
)
def test_anything_else_is_refused(value, words):
    with pytest.raises(BadRequestError, match=f"Invalid `prompt_tokens`: should be {words}"):
        Usage.from_payload({"prompt_tokens": value})
