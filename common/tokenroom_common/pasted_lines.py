"""Writes and reads the long lines that people copy between machines, such as invitations."""

import base64
import json
import re
import zlib
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from tokenroom_protocol.errors import SetupError

_Content = TypeVar("_Content", bound=BaseModel)
_CHECK = "check"


class Kind(NamedTuple):
    """A line is the prefix, its version, a colon, and JSON in base64."""

    prefix: str
    versions: tuple[int, ...]
    description: str
    command: str
    """The one that prints such a line."""
    unchecked_version: int | None = None
    """A version whose lines have no checksum."""


def write(kind: Kind, version: int, content: BaseModel) -> str:
    fields = content.model_dump(mode="json", exclude_none=True)
    if version != kind.unchecked_version:
        fields[_CHECK] = _checksum(fields)
    encoded = base64.urlsafe_b64encode(_json(fields)).decode().rstrip("=")
    return f"{kind.prefix}{version}:{encoded}"


def parse(pasted: str, kind: Kind, model: type[_Content]) -> _Content:
    """Decode a line, even if a mail program has wrapped it, quoted it or added text."""
    start = re.search(rf"{kind.prefix}(\d{{1,4}}):", pasted)
    if start is None or int(start[1]) not in kind.versions:
        fix = "Upgrade tokenroom." if start else f"Get one with {kind.command} and paste it."
        raise SetupError(f"That is not {kind.description} that this release reads. {fix}")
    encoded = re.sub(r"[^A-Za-z0-9_-]", "", pasted[start.end() :])
    try:
        text = base64.urlsafe_b64decode(encoded + "A" * (-len(encoded) % 4)).decode(
            errors="replace"
        )
        fields = json.JSONDecoder().raw_decode(text)[0]
        content = model.model_validate(fields)
        if int(start[1]) == kind.unchecked_version or fields.pop(_CHECK, None) == _checksum(fields):
            return content
    except (ValueError, RecursionError):
        pass
    raise SetupError(f"That is {kind.description}, but cut short or damaged. Copy all of it again.")


def _checksum(fields: object) -> int:
    return zlib.crc32(_json(fields))


def _json(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()
