"""Gets the logprobs that llama-server leaves out: a prompt's, and those of speculated tokens.

For each token, the server is forced to write just that one. It reports the probability from
before any bias, and its prompt cache makes each step cost one token's work.
"""

import codecs
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from tokenroom_boxagent.engines import logprobs
from tokenroom_boxagent.engines.rewording import Body
from tokenroom_boxagent.output.json_path import at, count, items, text
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol import errors
from tokenroom_protocol.work.base import TokenLogprob
from tokenroom_protocol.work.generation import Generation

_FORCING_BIAS = 1e6
# How far down the likeliest tokens we look for one that is only a part of a character.
_SEARCH_DEPTHS = (256, 32768)


class _Token(NamedTuple):
    id: int
    utf8: bytes


class Scorer:
    def __init__(
        self, post: Callable[[str, Body], Awaitable[Any]], request: Generation[Any], ctx: int
    ) -> None:
        self._post = post
        self._request = request
        self._ctx = ctx

    async def echo(self, output: PartialText, prompt: str | list[int]) -> None:
        """Write the prompt into the output, with its logprobs."""
        tokens = await self._tokenize(prompt, add_special=isinstance(prompt, str))
        if 0 < self._ctx <= len(tokens):
            raise errors.context_exceeded(len(tokens), self._ctx)
        if isinstance(prompt, str):
            await self._write(output, tokens, prompt)
        else:
            await self._write(output, tokens, _decode(b"".join(token.utf8 for token in tokens)))

    async def score_rest(self, output: PartialText, whole: str, *, add_special: bool) -> None:
        """Release the output's unscored text. `whole` is the prompt and all of the answer."""
        if whole.endswith(rest := output.unscored):
            output.unscored = ""
            await self._write(output, await self._tokenize(whole, add_special=add_special), rest)

    async def _write(self, output: PartialText, tokens: list[_Token], ending: str) -> None:
        """Score the last tokens, which spell `ending`, and add each to the output."""
        data, first, covered = ending.encode(), len(tokens), 0
        while first and covered < len(data):
            first -= 1
            covered += len(tokens[first].utf8)
        # The first token may begin before the text, as with a space that the tokenizer adds.
        start, decoder = len(data) - covered, codecs.getincrementaldecoder("utf-8")("replace")
        for index in range(first, len(tokens)):
            end = start + len(tokens[index].utf8)
            piece = data[0 if index == first else start : end]
            entry = await self._score([token.id for token in tokens[:index]], tokens[index])
            fields = {"token": _decode(piece), "utf8": list(piece), "id": tokens[index].id}
            output.add_scored_text(decoder.decode(piece), [entry.model_copy(update=fields)])
            start = end

    async def _score(self, before: list[int], token: _Token) -> TokenLogprob:
        if not before:
            return TokenLogprob(token="")
        is_whole = _decode(token.utf8).encode() == token.utf8
        alternatives = self._request.top_logprobs or 1
        if is_whole and (entry := await self._force(before, token.id, alternatives)):
            return self._read(entry)
        # The server cannot answer with half a character, so have it write another token.
        for depth in _SEARCH_DEPTHS:
            entry = await self._force(before, "a", depth) or {}
            for candidate in items(entry, "top_logprobs"):
                if at(candidate, "id") == token.id:
                    return self._read(entry | {"logprob": at(candidate, "logprob")})
        return self._read(entry | {"logprob": logprobs.VERY_UNLIKELY})

    async def _force(self, before: list[int], token: int | str, alternatives: int) -> Any:
        body = {
            "prompt": before,
            "logit_bias": [[token, _FORCING_BIAS]],
            "n_predict": 1,
            "n_probs": alternatives,
            "temperature": 0,
            "response_fields": ["completion_probabilities"],
        }
        return at(await self._post("/completion", body), "completion_probabilities", 0)

    def _read(self, entry: Body) -> TokenLogprob:
        return logprobs.read([entry | {"token": "?"}], self._request)[0]  # a marker has no text

    async def _tokenize(self, content: str | list[int], *, add_special: bool) -> list[_Token]:
        body = {"content": content, "add_special": add_special, "with_pieces": True}
        return [
            _Token(
                count(token, "id"), bytes(items(token, "piece")) or text(token, "piece").encode()
            )
            for token in items(await self._post("/tokenize", body), "tokens")
        ]


def _decode(data: bytes) -> str:
    return data.decode(errors="replace")
