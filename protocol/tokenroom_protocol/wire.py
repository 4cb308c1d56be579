"""The base classes and field types of everything that is validated after crossing the wire."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema

from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import first_fault

NAME_CHARS = 512


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _natural_schema(*_: object) -> core_schema.CoreSchema:
    """Take 3 and 3.0, but not "3" or true. Unlike `_whole`, this costs no call for each value."""
    number = core_schema.float_schema(strict=True, allow_inf_nan=False)  # exact below 2**53
    whole = core_schema.int_schema(ge=0, lt=2**53)
    return core_schema.chain_schema([core_schema.custom_error_schema(number, "int_type"), whole])


Name = Annotated[str, Field(strict=True, min_length=1, max_length=NAME_CHARS)]
Text = Annotated[str, Field(strict=True)]
Flag = Annotated[bool, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Integer = Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63), BeforeValidator(_whole)]
Natural = Annotated[int, GetPydanticSchema(_natural_schema)]
Amount = Annotated[Integer, Field(gt=0, lt=2**31)]
Source = Annotated[Text, Field(min_length=1, max_length=2048, pattern=r"^[^\x00]*$")]
"""Where a model comes from: `hf:org/repo[:quant]`, or a file on a box."""


class Wire(BaseModel):
    """An immutable set of fields. It ignores unknown fields, and reads null as absent."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data

    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(payload, by_name=False)  # only wire names count
        except ValidationError as error:
            path, reason = first_fault(error)
            raise BadRequestError(f"Invalid `{path}`: {reason}.", {"param": path}) from None

    def to_payload(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True)


def _wire_name(name: str) -> str:
    return name if name in ("tool_calls", "finish_reason") else to_camel(name)


class CamelWire(Wire):
    """A `Wire` whose fields are camelCase on the wire, but for those that OpenAI has named."""

    model_config = ConfigDict(alias_generator=_wire_name)
