"""Tokenizing: turns a text into a model's token ids, or token ids back into text."""

from pydantic import Field, field_validator

from tokenroom_protocol.wire import Flag
from tokenroom_protocol.work.base import Result, Work

TokenIds = list[int]
_MOST_TOKEN_ID = 2**31 - 1


def text_or_token_ids(value: object) -> object:
    """Check a field that takes either. For a union, pydantic would blame only one of the two."""
    if isinstance(value, str) or (
        isinstance(value, list) and all(type(n) is int and 0 <= n <= _MOST_TOKEN_ID for n in value)
    ):
        return value
    raise ValueError("should be a string or a list of token ids")


class TokenizeResult(Result):
    """The ids of a text, or the text of some ids."""

    tokens: TokenIds = []
    pieces: list[str | list[int]] | None = None
    """Each token's text, or its bytes if it is only a part of a character."""
    text: str = ""


class TokenizeRequest(Work[TokenizeResult]):
    """A text to turn into token ids, or token ids to turn into text."""

    content: str | TokenIds = Field(alias="tokenize")
    add_special: Flag = False
    """Add the markers, such as BOS, that the model expects around a prompt."""
    parse_special: Flag = True
    """Read a marker's name in the text as that marker."""
    with_pieces: Flag = False

    _check_content = field_validator("content", mode="before")(text_or_token_ids)
