"""Builds the request for the rest of an answer that another card began, and joins both parts."""

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.output.partial_answer import reasoning_tokens_in
from tokenroom_protocol.errors import BoxOfflineError
from tokenroom_protocol.jobs import Continuation, JobInfo, needed_to_continue
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import REST_OF_CONTEXT, ChatMessage, ChatRequest, ChatResult


def check(card: Card, request: ChatRequest, job: JobInfo) -> None:
    """Refuse a continuation that the bridge sent here on the strength of an outdated report."""
    has_reasoning = bool(job.continues and job.continues.reasoning)
    needed = needed_to_continue(has_reasoning=has_reasoning, wants_json=request.wants_json)
    if not needed <= card.engine_model.continues:
        raise BoxOfflineError("This card cannot continue such an answer.")
    if job.written_by and card.identity and job.written_by.differs_from(card.identity):
        raise BoxOfflineError(
            "This card holds a different model than the one that began the answer."
        )


def request_for_rest(request: ChatRequest, begun: Continuation, tokens: int) -> ChatRequest | None:
    """Return the request for the rest of the answer, or None if `max_tokens` is used up."""
    budget = request.max_tokens
    if budget is not None and budget != REST_OF_CONTEXT and (budget := budget - tokens) < 1:
        return None
    *turns, last = request.messages
    # If the caller began the answer itself, extend that turn. Otherwise add one.
    if last.role != "assistant" or not isinstance(last.content, str):
        turns, last = request.messages, ChatMessage(role="assistant")
    reasoning = (last.reasoning_content or "") + begun.reasoning
    content = f"{last.content}{begun.content}"
    answer = ChatMessage(role="assistant", content=content, reasoning_content=reasoning or None)
    return request.model_copy(update={"messages": [*turns, answer], "max_tokens": budget})


def join(begun: Continuation, tokens: int, rest: ChatResult) -> ChatResult:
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
    content, reasoning = begun.content + rest.content, begun.reasoning + (rest.reasoning or "")
    whole = {"content": content, "reasoning": reasoning or None, "usage": usage}
    return rest.model_copy(update=whole)
