"""Tries a request on a model and then on its fallbacks, for the gateway and the Python client."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tokenroom._fallback_watch import FallbackWatch
from tokenroom_common.fallbacks import chain_of
from tokenroom_protocol import errors, features
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import AnyResult, Delta, OnDelta, Work
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.count import CountRequest
from tokenroom_protocol.work.generation import Generation
from tokenroom_protocol.work.transcription import TranscriptionRequest

T = TypeVar("T")

_CAUSE_CHARS = 450  # a long list of loaded models must not push out the next cause
_AWAY = (
    errors.ModelUnavailableError,
    errors.BoxOfflineError,
    errors.OverloadedError,
    errors.ModelNotLoadedError,
    errors.NoModelLoadedError,
)


class Step(NamedTuple):
    """One model of a chain."""

    model: str
    fallback_for: str | None
    """The model that was asked for, unless it is this one."""

    def mark(self, result: AnyResult) -> AnyResult:
        return result.model_copy(update={"fallback_for": self.fallback_for})


Attempt = Callable[[Step, OnDelta | None], Awaitable[T]]


def may_fall_back(work: Work[Any]) -> bool:
    """Return whether work means the same to any model. Vectors, scores and token ids do not."""
    if isinstance(work, CompletionRequest) and not isinstance(work.prompt, str):
        return False
    if isinstance(work, Generation):
        return not any(token.isdecimal() for token in work.logit_bias or ())
    return isinstance(work, CountRequest | TranscriptionRequest)


async def run_with_fallbacks(
    backend: Backend,
    table: Mapping[str, str],
    watch: FallbackWatch,
    work: Work[AnyResult],
    on_delta: OnDelta | None = None,
) -> AnyResult:
    """Run work whose model has its real name, with no key to limit it."""
    if work.model is None or work.model not in table or not may_fall_back(work):
        return await backend.run(work, on_delta)

    async def attempt(step: Step, pass_on: OnDelta | None) -> AnyResult:
        return step.mark(await backend.run(work.model_copy(update={"model": step.model}), pass_on))

    return await first_answer(chain_of(work.model, table), attempt, on_delta, watch)


async def first_answer(
    chain: Sequence[str], attempt: Attempt[T], on_delta: OnDelta | None, watch: FallbackWatch | None
) -> T:
    """Return the answer of the first model that gives one, or raise an error with every cause."""
    failures: dict[str, TokenroomError] = {}
    untried, left_early = deque(chain), deque[str]()
    # A wait is better than an error, so a model that was left early gets another turn at the end.
    while turns := untried or left_early:
        model = turns.popleft()
        step = Step(model, None if model == chain[0] else chain[0])
        turn = _Turn(step, on_delta)
        try:
            if watch is None or not untried:
                return await attempt(step, turn.on_delta)
            return await turn.run_watched(attempt, watch, list(untried))
        except _LeftEarlyError:
            left_early.append(model)
        except TokenroomError as error:
            failures[model] = error
            if turn.has_text or (model == chain[0] and not isinstance(error, _AWAY)):
                break
            if not (isinstance(error, _AWAY) or _is_beyond_model(error)):
                untried.clear()
    raise _with_all_causes(chain, failures)


class _LeftEarlyError(Exception):
    """The request was taken back from a model that still had it."""


class _Turn:
    """One model's turn at a request. Once it has passed on text, no other gets one."""

    def __init__(self, step: Step, on_delta: OnDelta | None) -> None:
        self.has_text = False
        self.on_delta = self._pass_on if on_delta else None
        self._step = step
        self._receiver = on_delta
        self._is_over = False

    async def run_watched(self, attempt: Attempt[T], watch: FallbackWatch, rest: list[str]) -> T:
        async def end_when_due() -> None:
            streams = self.on_delta is not None
            if await watch.wait_to_leave(self._step.model, rest, lambda: self.has_text, streams):
                self._is_over = True
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watching = asyncio.create_task(end_when_due())
                try:
                    answer = await attempt(self._step, self.on_delta)
                finally:
                    watching.cancel()
        except TimeoutError:
            if not self._is_over:
                raise
        if self._is_over:  # even if the answer just made it: some of its text may be dropped
            raise _LeftEarlyError
        return answer

    def _pass_on(self, delta: Delta) -> None:
        if self._receiver is None or self._is_over:
            return
        if self._step.fallback_for and (delta.model or not self.has_text):
            model = delta.model or self._step.model
            delta = replace(delta, model=model, fallback_for=self._step.fallback_for)
        self.has_text = True
        self._receiver(delta)


def _is_beyond_model(error: TokenroomError) -> bool:
    """Return whether the request is too much for this fallback, but perhaps not for the next."""
    return isinstance(error, errors.ContextExceededError) or features.lacking(error) is not None


def _with_all_causes(chain: Sequence[str], failures: dict[str, TokenroomError]) -> TokenroomError:
    """Keep the first model's code. A fallback's overflow would make an agent cut its history."""
    (first_model, first), *others = [(name, failures[name]) for name in chain if name in failures]
    if not others and first_model == chain[0]:
        return first
    causes = [first.message if first_model == chain[0] else f"{chain[0]!r} was busy or away."]
    causes += [
        f"The fallback {name!r} failed too: {failures[name].message}"
        for name in chain[1:]
        if name in failures
    ]
    message = " ".join(shorten(cause, _CAUSE_CHARS) for cause in causes)
    return TokenroomError.from_payload(first.to_payload() | {"error": message})
