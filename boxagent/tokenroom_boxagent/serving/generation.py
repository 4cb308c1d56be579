"""What chats and completions share on a card: their defaults, output limit and share of a pool."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pool_gate import Claim
from tokenroom_boxagent.engines.engine_errors import PoolFullError
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.work.base import BYTES_PER_TOKEN
from tokenroom_protocol.work.generation import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_TEMPERATURE,
    REST_OF_CONTEXT,
    AnyCompletion,
    Generation,
    pool_demand,
)

Output = TypeVar("Output", bound=PartialText)
_Request = TypeVar("_Request", bound=Generation[Any])
CountPrompt = Callable[[], Awaitable[int | None]]
"""Returns the engine's count of the prompt, or None if it cannot give one."""


def sampling_defaults(card: Card, *, with_temperature: bool = True) -> dict[str, Any]:
    """Return the values for the options that a request leaves out."""
    values: dict[str, Any] = {"max_tokens": DEFAULT_MAX_TOKENS}
    if with_temperature:
        values["temperature"] = DEFAULT_TEMPERATURE
    return values | (card.options.sampling.to_payload() if card.options.sampling else {})


async def output_limit(card: Card, request: Generation[Any], count: CountPrompt) -> int | None:
    """Return `max_tokens`, lowered to what the prompt leaves of the context."""
    limit, ctx = request.max_tokens, card.engine_model.ctx
    if limit is None or limit == REST_OF_CONTEXT or not ctx:
        return limit
    if limit + (estimate := request.demand().prompt_tokens) <= ctx:
        return limit
    # An estimate may be too high, and must not cut an answer short.
    room = ctx - (await count() or estimate // 2)
    return min(limit, room if room > 0 else ctx)  # whether it overflows is for the engine to say


def with_limit(request: _Request, max_tokens: int | None) -> _Request:
    is_same = max_tokens == request.max_tokens
    return request if is_same else request.model_copy(update={"max_tokens": max_tokens})


async def in_pool(
    run: Run[Any],
    request: Generation[Any],
    count: CountPrompt,
    generate: Callable[[], Awaitable[Output]],
) -> Output:
    """Generate beside the card's other requests, or alone if their shared context runs out."""
    card, gate = run.card, run.card.traffic.pool_gate
    try:
        async with gate.shared(_claim(card, request, count), card.pool):
            return await generate()
    except PoolFullError:
        card.shares_context = True
        if run.has_sent_text:
            raise
    async with gate.exclusive():
        return await generate()


def check_finished(card: Card, output: PartialText) -> None:
    """Raise if the engine broke off, or left out logprobs that were asked for."""
    output.check_finished()
    if output.unscored:
        advice = "It sent text without them. On llama-server, load the model with --ngram off."
        raise unsupported(card.model, ["logprobs"], advice)


def timed(result: AnyCompletion, output: PartialText, started_at: float) -> AnyCompletion:
    """Return the result with its time to the first token. `started_at` is of `time.monotonic`."""
    first_at = output.first_token_at
    first_token_ms = first_at and round((first_at - started_at) * 1000)
    return result.model_copy(update={"first_token_ms": first_token_ms})


def _claim(card: Card, request: Generation[Any], count: CountPrompt) -> Claim:
    pool, estimate = card.pool or card.engine_model.ctx, request.demand().prompt_tokens

    async def exactly() -> int:
        return pool_demand(await count() or estimate, request.max_tokens, pool)

    # An upper bound, since no token is shorter than a byte.
    return Claim(pool_demand(BYTES_PER_TOKEN * estimate, request.max_tokens, pool), exactly)
