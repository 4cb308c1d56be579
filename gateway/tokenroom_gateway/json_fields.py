"""Reads a client's JSON so that every error names the field as the client spelled it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from tokenroom_gateway.left_out import LeftOut
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import first_fault, shorten
from tokenroom_protocol.wire import NAME_CHARS, Wire

Json = dict[str, Any]
Unsupported = Mapping[str, tuple[object, ...]]
"""Fields that would change the answer but that we cannot honour, with their harmless values."""

_Model = TypeVar("_Model", bound=Wire)


class JsonField:
    """A value in a request, with its path there. Null counts as absent.

    Indexing and iterating give more fields. The methods named for a type return the checked value.
    """

    __slots__ = ("left_out", "path", "value")

    def __init__(self, value: Any, path: str = "", left_out: LeftOut | None = None) -> None:
        self.value = value
        self.path = path
        self.left_out = left_out or LeftOut()
        """What the answer goes without. All fields that come from one body share it."""

    def __getitem__(self, name: str) -> "JsonField":
        if isinstance(self.value, dict):
            value = self.value.get(name)
        elif (value := self.value) is not None:
            raise self.invalid("should be an object")
        return JsonField(value, f"{self.path}.{name}" if self.path else name, self.left_out)

    def __bool__(self) -> bool:
        """Return whether it is present, so that `a or b` is the spelling that the client used."""
        return self.value is not None

    def __iter__(self) -> Iterator["JsonField"]:
        if self.value is not None and not isinstance(self.value, list):
            raise self.invalid("should be a list")
        items = enumerate(self.value or ())
        return (JsonField(item, f"{self.path}[{n}]", self.left_out) for n, item in items)

    def with_value(self, value: Any) -> "JsonField":
        return JsonField(value, self.path, self.left_out)

    def mapping(self) -> Json:
        if not isinstance(self.value, dict):
            raise self.invalid("should be an object")
        return self.value

    def text(self, default: str | None = None) -> str:
        value = default if self.value is None else self.value
        if not isinstance(value, str):
            raise self.invalid("should be a string")
        return value

    def name(self) -> str:
        if not 0 < len(self.text()) <= NAME_CHARS:
            raise self.invalid(f"should have 1 to {NAME_CHARS} characters")
        return self.text()

    def flag(self, default: bool = False) -> bool:
        value = default if self.value is None else self.value
        if not isinstance(value, bool):
            raise self.invalid("should be true or false")
        return value

    def integer(self, default: int | None = None) -> int:
        value = default if self.value is None else self.value
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
            raise self.invalid("should be a whole number")
        return int(value)

    def one_of(self, *choices: str, default: str | None = None) -> str:
        value = default if self.value is None else self.value
        if value not in choices:
            raise self.invalid(f"should be {' or '.join(map(repr, choices))}")
        return str(value)

    def invalid(self, reason: str) -> BadRequestError:
        path = shorten(self.path)
        return BadRequestError(f"Invalid `{path}`: {reason}.", {"param": path})

    def unsupported(self, advice: str = "Leave it out.") -> BadRequestError:
        path = shorten(self.path)
        return BadRequestError(f"`{path}` is not supported. {advice}", {"param": path})

    def unsupported_type(self, things: str) -> BadRequestError:
        """Return the error for an object whose `type` we do not support."""
        return self.invalid(
            f"{things} of type {shorten(self['type'].text(), 60)!r} cannot be served"
        )

    def refuse(self, fields: Unsupported, advice: str = "Leave it out.") -> None:
        """Raise if this object sets one of these fields to a value that is not harmless."""
        if names := self._harmful(fields):
            raise self[names[0]].unsupported(advice)

    def leave_out(self, fields: Unsupported) -> None:
        """Like `refuse`, for fields without which the answer is still of use."""
        for name in self._harmful(fields):
            self.left_out.add(name)

    def _harmful(self, fields: Unsupported) -> list[str]:
        if self.value is None or self.mapping().keys().isdisjoint(fields.keys()):
            return []
        return [name for name in fields if self.value.get(name) not in (None, *fields[name])]

    def present(self, *names: str) -> dict[str, "JsonField"]:
        """Like `pick`, without the absent ones. Most requests set few of their many options."""
        values = {} if self.value is None else self.mapping()
        return {name: self[name] for name in names if name in values}

    def pick(self, *names: str) -> dict[str, "JsonField"]:
        return {name: self[name] for name in names}


def validate(kind: type[_Model], fields: Mapping[str, object]) -> _Model:
    """Build one of our models. An error in a JsonField is reported at the client's path."""
    values = {name: v.value if isinstance(v, JsonField) else v for name, v in fields.items()}
    try:
        return kind.model_validate(values, by_name=False)
    except ValidationError as error:
        path, reason = first_fault(error)
    ours = re.split(r"[.\[]", path)[0]
    if isinstance(source := fields.get(ours), JsonField):
        path = source.path + path.removeprefix(ours)
    raise JsonField(None, path).invalid(reason)
