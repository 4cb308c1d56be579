"""Answers one HTTP request with several choices. Each is a request of its own to the backend.

So the choices spread over all cards, work on every engine, and fail over one by one.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Generic

from tokenroom._fallbacks import Step
from tokenroom_gateway.agents import dispatch
from tokenroom_gateway.caller import Caller
from tokenroom_gateway.json_fields import JsonField
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta, OnDelta, Usage
from tokenroom_protocol.work.generation import AnyCompletion, Generation

_MOST_AT_ONCE = 16  # each running choice holds a copy of the prompt


@dataclass(frozen=True, slots=True)
class ChoiceDelta(Delta):
    index: int = 0


@dataclass(slots=True)
class Choices(Generic[AnyCompletion]):
    """The results of all choices in their order, and their usage together."""

    results: list[AnyCompletion]
    usage: Usage
    model: str
    """With `node` and `gpu`: who wrote the first choice."""
    node: str
    gpu: str
    hosted: str | None
    fallback_for: str | None


def read_count(body: JsonField, prompts: int, limits: Limits) -> int:
    """Return `n`, the number of choices for each prompt."""
    if (count := body["n"].integer(1)) < 1:
        raise body["n"].invalid("should be at least 1")
    if count * prompts > limits.choices:
        field = body["prompt"] if prompts > limits.choices else body["n"]
        raise field.invalid(f"asks for too many answers at once (limit choices: {limits.choices})")
    return count


async def run_choices(
    caller: Caller,
    prompts: Sequence[Generation[AnyCompletion]],
    count: int,
    on_delta: OnDelta | None = None,
) -> Choices[AnyCompletion]:
    """Run each prompt `count` times. If one choice fails, the others are cancelled."""
    if len(prompts) * count == 1:
        return _together([await dispatch.run(caller, prompts[0], on_delta)], count)
    async with dispatch.for_choices(caller, prompts) as works:
        # An answer names one model, so its choices fall back together or not at all.
        return await caller.on_one_model(works, partial(_run_all, caller, works, count), on_delta)


async def _run_all(
    caller: Caller,
    prompts: Sequence[Generation[AnyCompletion]],
    count: int,
    step: Step | None,
    on_delta: OnDelta | None,
) -> Choices[AnyCompletion]:
    total = len(prompts) * count
    todo = enumerate(_reseeded(work, number) for work in prompts for number in range(count))
    results: dict[int, AnyCompletion] = {}
    deltas = _Deltas(on_delta, total) if on_delta else None

    async def work_off() -> None:
        for index, work in todo:
            pass_on = partial(deltas.pass_on, index) if deltas else None
            results[index] = await caller.run_step(work, step, pass_on)

    # A key that limits its requests gets one slot for this request, as for any other.
    at_once = 1 if caller.key and caller.key.concurrency else _MOST_AT_ONCE
    workers = [asyncio.create_task(work_off()) for _ in range(min(at_once, total))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return _together([results[index] for index in sorted(results)], count)


def index_of(delta: Delta) -> int:
    return delta.index if isinstance(delta, ChoiceDelta) else 0


def _reseeded(work: Generation[AnyCompletion], number: int) -> Generation[AnyCompletion]:
    """Give each choice a seed of its own, or they would all be the same. -1 means random."""
    if work.seed in (None, -1) or not number:
        return work
    return work.model_copy(update={"seed": (work.seed + number) % 2**31})


class _Deltas:
    """Marks each choice's deltas with its index, and passes them on."""

    def __init__(self, on_delta: OnDelta, total: int) -> None:
        self._on_delta = on_delta
        self._unopened = range(total)

    def pass_on(self, index: int, delta: Delta) -> None:
        # OpenAI's SDKs need the choices to appear in order, whichever is written first.
        for other in self._unopened:
            writer = (delta.model, delta.node, delta.gpu)
            self._on_delta(ChoiceDelta("", "", *writer, hosted=delta.hosted, index=other))
        self._unopened = range(0)
        values = {field.name: getattr(delta, field.name) for field in fields(Delta)}
        self._on_delta(ChoiceDelta(**values, index=index))


def _together(results: list[AnyCompletion], count: int) -> Choices[AnyCompletion]:
    first, usage = results[0], results[0].usage
    if len(results) > 1:
        prompts = [result.usage for result in results[::count]]  # as OpenAI counts: once each
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(result.usage.completion_tokens for result in results)
        usage = Usage(
            prompt_tokens=read,
            completion_tokens=written,
            total_tokens=read + written,
            cached_tokens=sum(usage.cached_tokens or 0 for usage in prompts),
            reasoning_tokens=sum(result.usage.reasoning_tokens or 0 for result in results) or None,
        )
    hosted = next((result.hosted for result in results if result.hosted), None)
    return Choices(results, usage, first.model, first.node, first.gpu, hosted, first.fallback_for)
