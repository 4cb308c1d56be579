"""Validates what the console's forms send, and words their mistakes for people."""

from typing import Annotated, TypeVar

from pydantic import Strict, ValidationError

from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.library import Copies, IdleSeconds
from tokenroom_protocol.members import Rights
from tokenroom_protocol.options import ModelOptions, Sampling
from tokenroom_protocol.text import first_fault
from tokenroom_protocol.wire import Amount, CamelWire, Flag, Name, Source

_Form = TypeVar("_Form", bound=CamelWire)
_REASONS = {
    "extra_forbidden": f"is not one of {', '.join(Sampling.model_fields)}",
    "missing": "is needed",
    "int_type": "should be a whole number",
    "greater_than": "should be more than {gt:g}",
    "greater_than_equal": "should be at least {ge:g}",
    "less_than": "is too large",
    "less_than_equal": "should be at most {le:,.10g}",
    "string_pattern_mismatch": "has a character that cannot be used",
    "string_too_long": "is too long",
}


class SourceForm(CamelWire):
    """A source and how to load it. Each field is also one of `Order`."""

    source: Source
    draft: Source | None = None
    ctx: Amount | None = None
    slots: Amount | None = None
    allow_spill: Flag = False
    options: ModelOptions | None = None


class EntryForm(CamelWire):
    """A model of the library, and when it is loaded."""

    model: Name
    copies: Copies = 0
    idle_s: IdleSeconds | None = None
    node: Name | None = None
    replace: Flag = False


class BoxForm(CamelWire):
    node: Name


class MemberForm(CamelWire):
    name: Name


class InvitationForm(MemberForm):
    rights: Annotated[Rights, Strict(False)]
    address: Name | None = None


def read_form(form: type[_Form], fields: Json) -> _Form:
    """Validate a form. An error's message is only what follows the field's label on the page."""
    try:
        return form.model_validate(fields, by_name=False)
    except ValidationError as error:
        path, reason = first_fault(error)
        fault = error.errors()[0]
        if plainer := _REASONS.get(fault["type"]):
            reason = plainer.format_map(fault.get("ctx", {}))
        raise BadRequestError(f"{reason}.", {"param": path}) from None
