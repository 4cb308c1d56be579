"""Parses a model's options from the flags of `load`, and from the tables of `config.toml`."""

import json
from typing import Any

from pydantic import ValidationError

from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.options import ModelOptions, Sampling
from tokenroom_protocol.text import first_fault, shorten


def from_flags(**flags: Any) -> ModelOptions | None:
    """Return the options among a command's flags, or None if none of them was given."""
    given = {}
    for name in ModelOptions.model_fields:
        value = flags.get(name)
        value = ",".join(value) if isinstance(value, list | tuple) else value  # a repeated flag
        if value is not None and value is not False and value != "":
            given[name] = _parse_sampling(name, value) if name.endswith("sampling") else value
    try:
        return ModelOptions.model_validate(given) if given else None
    except ValidationError as error:
        path, reason = _explain(error)
        name, _, inner = path.partition(".")
        raise SetupError(f"Bad {f'{inner} in ' if inner else ''}{_flag(name)}: {reason}.") from None


def from_tables(tables: object, prefix: str = "") -> dict[str, ModelOptions]:
    """Return the options by model. An unquoted name such as qwen2.5 arrives as nested tables."""
    try:
        tables = json.loads(tables) if isinstance(tables, str) else tables
    except ValueError:
        tables = None
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ValueError("should hold a table for each model, such as [model_options.NAME]")
    found: dict[str, ModelOptions] = {}
    for name, table in tables.items():
        inner = {key: value for key, value in table.items() if _continues_name(key, value)}
        found |= from_tables(inner, f"{prefix}{name}.")
        try:
            if own := {key: value for key, value in table.items() if key not in inner}:
                found[prefix + name] = ModelOptions.model_validate(own)
        except ValidationError as error:
            path, reason = _explain(error)
            raise ValueError(f"{path} of {shorten(prefix + name, 80)!r} {reason}") from None
    return found


def _continues_name(key: str, value: object) -> bool:
    return isinstance(value, dict) and key not in ModelOptions.model_fields


def _parse_sampling(name: str, pairs: str) -> dict[str, float]:
    try:
        tight = "=".join(side.strip() for side in pairs.split("="))
        split = (pair.split("=") for pair in tight.replace(",", " ").split())
        return {key.replace("-", "_"): float(number) for key, number in split}
    except ValueError:
        raise SetupError(f"{_flag(name)} should look like temperature=0.6,top_k=20.") from None


def _explain(error: ValidationError) -> tuple[str, str]:
    path, reason = first_fault(error)
    if error.errors()[0]["type"] == "extra_forbidden":
        known = Sampling if "." in path else ModelOptions
        reason = f"is not one of {', '.join(known.model_fields)}"
    return path, reason


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
