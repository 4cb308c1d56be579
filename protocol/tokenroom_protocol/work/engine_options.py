"""The sampling options that only some engines have, under llama.cpp's names."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from tokenroom_protocol.wire import Flag, Integer, Name, Natural, Number, Text, Wire

# Each option that changes the answer, and the values with which it does not.
_SWITCHES: dict[str, tuple[object, ...]] = {
    "typical_p": (0, 1),
    "top_n_sigma": (0, -1),
    "repeat_last_n": (64,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "adaptive_target": (-1,),
    "samplers": (),
    "ignore_eos": (False,),
    "min_tokens": (0,),
}
SWITCHES = frozenset(_SWITCHES)
# An option that starts with one of these words only tunes that switch.
_SWITCH_BY_PREFIX = {
    "mirostat": "mirostat",
    "dry": "dry_multiplier",
    "xtc": "xtc_probability",
    "dynatemp": "dynatemp_range",
    "adaptive": "adaptive_target",
}
_EMPTY: tuple[object, ...] = (None, "", [], {})
_Words = Annotated[list[Text], Field(max_length=64, fail_fast=True)]


class EngineOptions(Wire):
    """Keeps only the options that have an effect. Many clients send all of them, switched off."""

    typical_p: Number | None = None
    top_n_sigma: Number | None = None
    repeat_last_n: Integer | None = None
    mirostat: Annotated[Integer, Field(ge=0, le=2)] | None = None
    mirostat_tau: Number | None = None
    mirostat_eta: Number | None = None
    dry_multiplier: Number | None = None
    dry_base: Number | None = None
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Integer | None = None
    dry_sequence_breakers: _Words | None = None
    xtc_probability: Number | None = None
    xtc_threshold: Number | None = None
    dynatemp_range: Number | None = None
    dynatemp_exponent: Number | None = None
    adaptive_target: Number | None = None
    adaptive_decay: Number | None = None
    samplers: _Words | Name | None = None
    """The order of the samplers."""
    ignore_eos: Flag | None = None
    min_tokens: Natural | None = None

    # These only end an answer early or keep more candidates, so other engines go without them.
    min_keep: Natural | None = None
    n_indent: Natural | None = None
    t_max_predict_ms: Integer | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_options(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data

        def has_effect(name: str) -> bool:
            switch = _SWITCH_BY_PREFIX.get(name.partition("_")[0], name)
            is_on = data.get(switch) not in (*_EMPTY, *_SWITCHES.get(switch, ()))
            return is_on and data[name] not in _EMPTY

        return {name: value for name, value in data.items() if has_effect(name)}

    @property
    def switches(self) -> frozenset[str]:
        """The names of the options that an engine must honour or refuse."""
        return SWITCHES & self.model_fields_set
