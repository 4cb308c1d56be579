"""Prints as JSON what `tokenroom` exports: each class with its methods, properties and fields."""

import dataclasses
import inspect
import json

import pydantic

import tokenroom

MADE_BY_CLIENTS = (tokenroom.Stream, tokenroom.AsyncStream)  # no program calls their constructors
SPECIAL_METHODS = ("__init__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__anext__")


def describe_method(function):
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        parameters[parameter.name] = {"kind": parameter.kind.name}
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            parameters[parameter.name]["position"] = position
        if parameter.default is not parameter.empty:
            parameters[parameter.name]["default"] = repr(parameter.default)
    required = [name for name, facts in parameters.items() if "default" not in facts]
    is_async = inspect.iscoroutinefunction(function)
    return {"parameters": parameters, "required": " ".join(required), "async": is_async}


def describe_members(kind):
    """Describe what tokenroom itself defines, and not what a class inherits from a library."""
    owners = [base for base in kind.__mro__ if base.__module__.startswith("tokenroom")]
    members = {}
    for name in {name for owner in owners for name in vars(owner)}:
        is_public = name in SPECIAL_METHODS or not name.startswith("_")
        if not is_public or (name == "__init__" and kind in MADE_BY_CLIENTS):
            continue
        member = getattr(kind, name)
        members[name] = describe_method(member) if inspect.isroutine(member) else "attribute"
    return members


def describe_fields(kind):
    """Return the fields of a model, a dataclass or a TypedDict, each with its default."""
    if issubclass(kind, pydantic.BaseModel):
        fields = kind.model_fields.items()
        return {name: repr(field.get_default(call_default_factory=True)) for name, field in fields}
    if dataclasses.is_dataclass(kind):
        return {field.name: repr(field.default) for field in dataclasses.fields(kind)}
    return dict.fromkeys(getattr(kind, "__optional_keys__", ()))


exported = {name: getattr(tokenroom, name) for name in tokenroom.__all__}
api = {
    name: {
        "bases": {base: True for base, other in exported.items() if other in kind.__mro__},
        "members": describe_members(kind),
        "fields": describe_fields(kind),
        "code": getattr(kind, "code", None),
    }
    for name, kind in exported.items()
    if inspect.isclass(kind)
}
print(json.dumps({name: api.get(name) for name in exported}))
