"""Collects raw text while an engine writes it, and sends each piece on as a delta."""

import time
from collections.abc import Callable, Sequence

import orjson

from tokenroom_protocol.errors import BoxOfflineError, ModelError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta, OnDelta, TokenLogprob, Usage
from tokenroom_protocol.work.generation import CompletionResult

_UNFINISHED = (None, "abort", "error", "load", "unload")


class PartialText:
    """The output of one call to an engine. The card's health checks follow its times."""

    def __init__(
        self, on_delta: OnDelta, limits: Limits, on_held_token: Callable[[], None] = lambda: None
    ) -> None:
        """`on_held_token` is called for each token that gives no delta, such as a tool call's."""
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.tokens = 0  # the engine's chunks so far, which mostly have one token each
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.scored = ""
        """The text that came with its logprobs."""
        self.unscored = ""
        """The text from the first token on that came without them. It is held back."""
        self._on_delta = on_delta
        self._on_held_token = on_held_token
        self._most_bytes = limits.payload_bytes
        self._bytes = 0
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._unsent_logprobs: list[TokenLogprob] = []

    def add_text(self, content: str, reasoning: str = "") -> None:
        if content or reasoning:
            self._count(content + reasoning)
            self._emit(content, reasoning)

    def add_scored_text(self, content: str, logprobs: Sequence[TokenLogprob]) -> None:
        """Add text for a request that wants logprobs. They may come before their text."""
        if self.unscored or (content and not logprobs and not self._unsent_logprobs):
            self.unscored += content
            self._count(content)
            self._on_held_token()
            return
        self.scored += content
        self._unsent_logprobs += logprobs
        self._bytes += sum(len(orjson.dumps(entry.to_payload())) for entry in logprobs)
        self.add_text(content)

    def check_finished(self) -> None:
        """Raise unless the engine ended the answer itself. A broken stream is never a `stop`."""
        if self.finish_reason in _UNFINISHED:
            raise BoxOfflineError("The engine's stream ended before the answer did.")

    def result(self) -> CompletionResult:
        return CompletionResult(
            content="".join(self._content),
            finish_reason=self._final_reason(),
            logprobs=self._logprobs or None,
            usage=self._final_usage(),
        )

    def _final_reason(self, usual: str = "stop") -> str | None:
        return self.finish_reason if self.finish_reason in ("length", "content_filter") else usual

    def _final_usage(self) -> Usage:
        usage = self.usage or Usage()
        completion = usage.completion_tokens or self.tokens
        counts = {"completion_tokens": completion, "total_tokens": usage.prompt_tokens + completion}
        return usage.model_copy(update=counts)

    def _emit(self, content: str, reasoning: str) -> None:
        if content:
            self._content.append(content)
        if reasoning:
            self._reasoning.append(reasoning)
        if self._unsent_logprobs and (content or reasoning):
            logprobs = tuple(self._unsent_logprobs if content else ())  # only content has them
            self._logprobs += logprobs
            self._unsent_logprobs.clear()
            self._on_delta(Delta(content, reasoning, logprobs=logprobs))
        elif content or reasoning:
            self._on_delta(Delta(content, reasoning))

    def _count(self, text: str) -> None:
        self.tokens += 1
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self._bytes += len(orjson.dumps(text))
        if self._bytes > self._most_bytes:
            raise ModelError(
                f"The answer outgrew {self._most_bytes} bytes (limit frame_bytes). Set max_tokens."
            )
