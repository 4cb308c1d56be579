"""Answers a chat on a card, or continues an answer that another card began."""

import time
from dataclasses import replace
from functools import partial

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.engines.engine_errors import OutputLimitError
from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.serving import (
    checked_answer,
    continuation,
    earlier_turns,
    generation,
    pictures,
    template_probe,
)
from tokenroom_boxagent.serving.checked_answer import Ask
from tokenroom_boxagent.serving.count import count_exactly
from tokenroom_boxagent.serving.prepare import check_capabilities, prepare
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.errors import ModelError
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import ChatRequest, ChatResult, estimate_tokens, with_begun_answer
from tokenroom_protocol.work.generation import REST_OF_CONTEXT

_MOST_REWORDINGS = 12


async def serve(run: Run[ChatResult], request: ChatRequest) -> ChatResult:
    job = run.dispatch.job
    request = await pictures.readable(request, run.card)
    if request.wants_json:
        turns = earlier_turns.ready_for_json(request.messages)
        request = request.model_copy(update={"messages": turns})
    await template_probe.probe_if_needed(run.card, request)
    if job is None or job.continues is None:
        return await _checked(run, Ask(request, run.send))
    continuation.check(run.card, request, job)
    rest = await _checked(run, Ask(request, run.send, job.continues))
    return continuation.join(job.continues, job.first_seq, rest)


async def _checked(run: Run[ChatResult], ask: Ask) -> ChatResult:
    generate = partial(_answer, run, time.monotonic())
    if not ask.request.tools and not ask.request.wants_json:
        return await generate(ask)
    check_capabilities(ask.request, run.card)
    return await checked_answer.answer(run, ask, generate)


async def _answer(run: Run[ChatResult], started_at: float, ask: Ask) -> ChatResult:
    if (prepared := _prepare(run, ask, run.card.quirks)) is None:
        whole = prepare(ask.request, run.card, run.card.quirks)
        read = await count_exactly(run.card, whole) or estimate_tokens(whole)
        read += run.dispatch.job.first_seq if run.dispatch.job else 0  # as an engine would count
        return ChatResult(finish_reason="length", usage=Usage(prompt_tokens=read))
    answer = await _reword_until_accepted(run, ask, prepared)
    return generation.timed(answer.result(), answer, started_at)


def _prepare(run: Run[ChatResult], ask: Ask, quirks: Quirks) -> ChatRequest | None:
    """Return the request for the engine, or None if another card has used up `max_tokens`."""
    prepared, job = prepare(ask.request, run.card, quirks), run.dispatch.job
    if job is None or ask.begun is None:
        return prepared
    begun = with_begun_answer(prepared, ask.begun.content, ask.begun.reasoning)
    return continuation.with_rest_of_limit(begun, job.first_seq)


async def _reword_until_accepted(
    run: Run[ChatResult], ask: Ask, prepared: ChatRequest
) -> PartialAnswer:
    """Generate the answer, and reword the request each time that the engine refuses it.

    An engine does not list what its template will refuse, so we learn that from its refusals.
    """
    card, quirks = run.card, run.card.quirks
    limit = await generation.output_limit(card, prepared, partial(count_exactly, card, prepared))
    for tries_left in reversed(range(_MOST_REWORDINGS + 1)):
        try:
            limited = generation.with_limit(prepared, limit)
            answer = await _generate_in_pool(run, ask, limited)
            break
        except OutputLimitError as error:
            if run.has_sent_text or limit == REST_OF_CONTEXT or not tries_left:
                raise error.fallback from None
            limit = REST_OF_CONTEXT  # which is less than what it refused
        except ModelError as error:
            if run.has_sent_text or not error.engine_status or not tries_left:
                raise
            for remedy in quirks.remedies(error.message, prepared):
                if (reworded := _prepare(run, ask, remedy)) and reworded != prepared:
                    quirks, prepared = remedy, reworded
                    break
            else:
                raise
    if tries_left < _MOST_REWORDINGS:
        card.quirks = quirks.lasting
    return answer


async def _generate_in_pool(run: Run[ChatResult], ask: Ask, request: ChatRequest) -> PartialAnswer:
    count = partial(count_exactly, run.card, request)
    return await generation.in_pool(run, request, count, partial(_generate, run, ask, request))


async def _generate(run: Run[ChatResult], ask: Ask, request: ChatRequest) -> PartialAnswer:
    card = run.card
    expected = ExpectedOutput.of(request, opens_thinking=_opens_thinking(card, request))
    if ask.json_is_call is not None:
        expected = replace(expected, bare_calls=ask.json_is_call)
    answer = PartialAnswer(ask.send, card.limits, expected, run.note_progress)
    async with run.calling_engine(answer) as engine:
        await engine.chat(card.engine_model, request, answer)
        generation.check_finished(card, answer)
    return answer


def _opens_thinking(card: Card, request: ChatRequest) -> bool:
    """Return whether the template makes the answer start inside a thinking tag."""
    wanted = None if request.reasoning_effort is None else request.reasoning_effort != "none"
    if card.options.opens_thinking is None:
        return wanted in card.engine_model.opens_thinking
    return card.options.opens_thinking and wanted is not False
