"""Checks and limits the rest of an answer that another card began, and joins both parts."""

from typing import Any, TypeVar

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.output.partial_answer import reasoning_tokens_in
from tokenroom_protocol.errors import BoxOfflineError
from tokenroom_protocol.jobs import Continuation, JobInfo
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import ChatResult
from tokenroom_protocol.work.generation import REST_OF_CONTEXT, AnyCompletion, Generation

_Request = TypeVar("_Request", bound=Generation[Any])


def check(card: Card, request: Generation[Any], job: JobInfo) -> None:
    """Refuse a continuation that the bridge sent here on the strength of an outdated report."""
    has_reasoning = bool(job.continues and job.continues.reasoning)
    abilities = card.engine_model.continues
    if not request.demand().can_be_continued_by(abilities, has_reasoning=has_reasoning):
        raise BoxOfflineError("This card cannot continue such an answer.")
    if job.written_by and card.identity and job.written_by.differs_from(card.identity):
        raise BoxOfflineError(
            "This card holds a different model than the one that began the answer."
        )


def with_rest_of_limit(request: _Request, tokens: int) -> _Request | None:
    """Return the request with so many fewer `max_tokens`, or None if they are used up."""
    budget = request.max_tokens
    if budget is not None and budget != REST_OF_CONTEXT and (budget := budget - tokens) < 1:
        return None
    return request.model_copy(update={"max_tokens": budget})


def join(begun: Continuation, tokens: int, rest: AnyCompletion) -> AnyCompletion:
    """Join the answer's two parts. The engine counted the first, of `tokens` chunks, as prompt."""
    prompt = max(rest.usage.prompt_tokens - tokens, 0)
    completion, cached = rest.usage.completion_tokens + tokens, rest.usage.cached_tokens
    thought = reasoning_tokens_in(tokens, begun.reasoning, begun.content) or 0
    usage = Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        cached_tokens=cached and min(cached, prompt),
        reasoning_tokens=thought + (rest.usage.reasoning_tokens or 0) or None,
    )
    logprobs = (begun.logprobs or []) + (rest.logprobs or [])
    whole = {"content": begun.content + rest.content, "logprobs": logprobs or None, "usage": usage}
    if isinstance(rest, ChatResult):
        whole["reasoning"] = begun.reasoning + (rest.reasoning or "") or None
    return rest.model_copy(update=whole)
