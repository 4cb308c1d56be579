"""Ollama's `keep_alive`, and its requests without a prompt, which load or unload a model."""

import asyncio
import re
import time
from typing import Any, TypeVar

from tokenroom_gateway.caller import Caller
from tokenroom_gateway.json_fields import JsonField
from tokenroom_protocol import errors
from tokenroom_protocol.cards import ModelState
from tokenroom_protocol.library import KeepLoaded
from tokenroom_protocol.work.base import Work

_Work = TypeVar("_Work", bound=Work[Any])

_UNIT_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})(ns|us|µs|ms|s|m|h|$)"
_DURATION = re.compile(rf"([-+]?)(?:{_PART}){{1,8}}")
_LONGEST_S = 10**9
_POLL_S = 0.05


def seconds_in(body: JsonField) -> float | None:
    """Read seconds, or a duration such as `1h30m`. Anything else counts as absent."""
    value = body["keep_alive"].value
    if isinstance(value, str) and (found := _DURATION.fullmatch(value := value.strip())):
        total = sum(float(number) * _UNIT_S[unit] for number, unit in re.findall(_PART, value))
        value = -total if found[1] == "-" else total
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value < _LONGEST_S else -1


def applied_to(work: _Work, body: JsonField) -> _Work:
    seconds = seconds_in(body)
    return work if seconds is None else work.model_copy(update={"keep_alive_s": seconds})


async def load_or_unload(caller: Caller, name: str, seconds: float | None) -> None:
    """Return once a library model is loaded, or with 0 seconds unloaded. A pin stays as it is."""
    if (await caller.describe(name)).state is None:
        return
    limits, wish = caller.app.limits, KeepLoaded(model=await caller.resolve(name), seconds=seconds)
    # A model that is busy, pinned or kept stays, so an unload is waited for only briefly.
    give_up_at = time.monotonic() + (limits.heartbeat_s if seconds == 0 else limits.deadline_s)
    pause_s = _POLL_S
    while time.monotonic() < give_up_at:
        models = await caller.app.backend.keep_loaded(wish)
        if (model := next((m for m in models if m.model == wish.model), None)) is None:
            raise errors.model_unavailable(name, [])
        if model.is_loaded == (seconds != 0):
            return
        if model.state == ModelState.UNAVAILABLE:
            message = f"The model {name!r} cannot be loaded. {model.reason}"
            raise errors.ModelError(message)
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.1, limits.heartbeat_s / 2)
    if seconds != 0:
        raise errors.timed_out(limits.deadline_s)
