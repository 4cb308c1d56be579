"""Reads a model's options as people write them: in flags, and in tables of `config.toml`."""

import json
from typing import Any

from pydantic import ValidationError

from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.options import ModelOptions, Sampling
from tokenroom_protocol.text import first_fault, shorten


def from_flags(**flags: str | int | None) -> ModelOptions | None:
    given = {
        name: _numbers(name, str(value)) if name.endswith("sampling") else value
        for name, value in flags.items()
        if value is not None and value is not False and value != ""
    }
    try:
        return ModelOptions.model_validate(given) if given else None
    except ValidationError as error:
        path, reason = _fault(error)
        name, _, inner = path.partition(".")
        raise SetupError(f"Bad {f'{inner} in ' if inner else ''}{_flag(name)}: {reason}.") from None


def from_tables(tables: object, prefix: str = "") -> dict[str, ModelOptions]:
    """By model. TOML reads an unquoted name such as qwen2.5 as a table within the table."""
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
            path, reason = _fault(error)
            raise ValueError(f"{path} of {shorten(prefix + name, 80)!r} {reason}") from None
    return found


def _continues_name(key: str, value: object) -> bool:
    return isinstance(value, dict) and key not in ModelOptions.model_fields


def _numbers(name: str, pairs: str) -> dict[str, Any]:
    try:
        tight = "=".join(side.strip() for side in pairs.split("="))
        split = (pair.split("=") for pair in tight.replace(",", " ").split())
        return {key.replace("-", "_"): float(number) for key, number in split}
    except ValueError:
        raise SetupError(f"{_flag(name)} should look like temperature=0.6,top_k=20.") from None


def _fault(error: ValidationError) -> tuple[str, str]:
    path, reason = first_fault(error)
    if error.errors()[0]["type"] == "extra_forbidden":
        known = Sampling if "." in path else ModelOptions
        reason = f"is not one of {', '.join(known.model_fields)}"
    return path, reason


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
