"""Reads logprobs in the two forms that engines send: a list of tokens, or parallel columns."""

import math
from typing import Any

from tokenroom_boxagent.output.json_path import at, items, text
from tokenroom_protocol.work.base import Logprob, TokenLogprob
from tokenroom_protocol.work.generation import Generation

VERY_UNLIKELY = -9999.0  # as OpenAI writes it, since JSON has no minus infinity


def read(logprobs: Any, request: Generation[Any]) -> list[TokenLogprob]:
    """Return the entries of an event, each with no more alternatives than were asked for."""
    most = request.top_logprobs or 0
    if items(logprobs, "tokens"):
        return _from_columns(logprobs, most)
    entries = items(logprobs) or items(logprobs, "content")
    return [
        TokenLogprob(
            **_fields(entry),
            top_logprobs=[Logprob(**_fields(top)) for top in items(entry, "top_logprobs")[:most]],
        )
        for entry in entries
        if text(entry, "token") or items(entry, "bytes")  # the end of the answer has neither
    ]


def _from_columns(columns: Any, most: int) -> list[TokenLogprob]:
    entries = []
    for index, token in enumerate(map(text, items(columns, "tokens"))):
        value, top = at(columns, "token_logprobs", index), at(columns, "top_logprobs", index)
        values = {name: _finite(top[name]) for name in top} if isinstance(top, dict) else {}
        likeliest = sorted(values, key=values.__getitem__, reverse=True)[:most]
        entries.append(
            TokenLogprob(
                token=token,
                logprob=None if value is None else _finite(value),
                top_logprobs=[Logprob(token=name, logprob=values[name]) for name in likeliest],
            )
        )
    return entries


def _fields(entry: Any) -> dict[str, Any]:
    token_id, utf8 = at(entry, "id"), items(entry, "bytes")
    return {
        "token": text(entry, "token"),
        "logprob": _finite(at(entry, "logprob")),
        "bytes": utf8 if utf8 and all(type(n) is int and 0 <= n < 256 for n in utf8) else None,
        "id": token_id if type(token_id) is int and 0 <= token_id < 2**31 else None,
    }


def _finite(value: Any) -> float:
    is_number = isinstance(value, int | float) and math.isfinite(value)
    return max(float(value), VERY_UNLIKELY) if is_number else VERY_UNLIKELY
