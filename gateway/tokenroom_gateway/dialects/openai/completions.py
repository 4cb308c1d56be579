"""Reads a request to /v1/completions, and writes its answer."""

import time
from collections import Counter
from collections.abc import Sequence

from tokenroom_gateway.choices import Choices, index_of
from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.encoding import GAP, event, new_id, template, to_json
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.dialects.logprobs import token_list
from tokenroom_gateway.dialects.openai import extensions
from tokenroom_gateway.dialects.openai.writer import DONE, usage_object
from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta, TokenLogprob
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import CompletionResult

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


def read_prompts(body: JsonField) -> list[JsonField]:
    """Return each prompt. A list of numbers is one prompt, in token ids."""
    match body["prompt"].value:
        case [str() | list(), *_]:
            return list(body["prompt"])
        case None | []:
            raise body["prompt"].invalid("should be a string, a list of token ids, or several")
    return [body["prompt"]]


def read_requests(body: JsonField, prompts: list[JsonField]) -> list[CompletionRequest]:
    fields = extensions.shared_fields(body) | options.logprob_fields(body["logprobs"])
    fields["max_tokens"] = extensions.max_tokens(body) or _DEFAULT_MAX_TOKENS
    fields["suffix"] = body["suffix"].text("") or None
    # Without logprobs, the writer echoes the prompt, and no engine needs to.
    fields["echo"] = (body["echo"].flag() and "logprobs" in fields) or None
    if fields["suffix"] and (fields["echo"] or any(isinstance(p.value, list) for p in prompts)):
        raise body["suffix"].invalid("needs a prompt in text, and no `echo` with `logprobs`")
    return [validate(CompletionRequest, fields | {"complete": prompt}) for prompt in prompts]


class CompletionWriter(Writer[Choices[CompletionResult]]):
    def __init__(self, body: JsonField, echoes: Sequence[str]) -> None:
        """`echoes` has the text to put before each choice, or is empty."""
        self._include_usage = body["stream_options"]["include_usage"].flag()
        self._echoes = echoes
        self._head: Json = {
            "id": new_id("cmpl-"),
            "object": "text_completion",
            "created": int(time.time()),
        }
        self._text_chunk = b""
        self._offsets = Counter[int]()
        """For each choice, how many characters its logprobs have covered."""

    def note_fallback(self, model: str) -> None:
        self._set_model(model)

    def write_body(self, choices: Choices[CompletionResult]) -> Json:
        entries = []
        for index, result in enumerate(choices.results):
            text = self._echoes[index] + result.content if self._echoes else result.content
            entries.append(self._choice(index, text, result.logprobs, result.finish_reason))
        usage = usage_object(choices.usage)
        return self._head | {"model": choices.model, "choices": entries, "usage": usage}

    def write_start(self, model: str) -> bytes:
        self._set_model(model)
        return b"".join(self._chunk(index, text) for index, text in enumerate(self._echoes))

    def write_delta(self, delta: Delta) -> bytes:
        if delta.model and delta.model != self._head["model"]:
            self._set_model(delta.model)
        if delta.logprobs or type(delta) is not Delta:
            return self._chunk(index_of(delta), delta.content, delta.logprobs)
        return self._text_chunk % to_json(delta.content)

    def write_keepalive(self) -> bytes:
        return self._chunk(0, "")

    def write_end(self, choices: Choices[CompletionResult]) -> bytes:
        events = [
            self._chunk(index, "", finish_reason=result.finish_reason)
            for index, result in enumerate(choices.results)
        ]
        if self._include_usage:
            events.append(event(self._head | {"choices": [], "usage": usage_object(choices.usage)}))
        return b"".join(events) + DONE

    def write_error(self, error: TokenroomError) -> bytes:
        return event({"error": openai_error(error, "prompt")})

    def _set_model(self, model: str) -> None:
        self._head["model"] = model
        self._text_chunk = template(self._chunk(0, GAP))

    def _chunk(
        self,
        index: int,
        text: object,
        logprobs: Sequence[TokenLogprob] = (),
        finish_reason: str | None = None,
    ) -> bytes:
        return event(self._head | {"choices": [self._choice(index, text, logprobs, finish_reason)]})

    def _choice(
        self,
        index: int,
        text: object,
        logprobs: Sequence[TokenLogprob] | None,
        finish_reason: str | None,
    ) -> Json:
        columns = self._columns(index, logprobs) if logprobs else None
        return {"index": index, "text": text, "logprobs": columns, "finish_reason": finish_reason}

    def _columns(self, index: int, logprobs: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry.token)
        return {
            "tokens": [entry.token for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [_likeliest(entry) for entry in logprobs],
            "text_offset": offsets,
            "content": token_list(logprobs),  # the form that llama-server's clients read
        }


def _likeliest(entry: TokenLogprob) -> Json | None:
    """Return the alternatives by their text. OpenAI lists the chosen token among them."""
    if entry.logprob is None:
        return None
    ranked: Json = {}
    for candidate in [*entry.top_logprobs, entry]:
        ranked.setdefault(candidate.token, candidate.logprob)
    return ranked
