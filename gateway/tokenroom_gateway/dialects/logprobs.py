"""Writes logprobs as a list of tokens, the form that OpenAI's chats, Ollama and llama.cpp share."""

from collections.abc import Iterable

from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.work.base import Logprob, TokenLogprob


def token_list(logprobs: Iterable[TokenLogprob] | None) -> list[Json]:
    return [
        _fields(entry) | {"top_logprobs": [_fields(top) for top in entry.top_logprobs]}
        for entry in logprobs or ()
    ]


def _fields(entry: Logprob) -> Json:
    utf8 = entry.utf8 or list(entry.token.encode())
    fields = {"token": entry.token, "logprob": entry.logprob, "bytes": utf8}
    return fields if entry.id is None else fields | {"id": entry.id}
