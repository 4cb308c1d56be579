"""Completes a raw prompt on a card, or continues a completion that another card began."""

import contextlib
import time
from functools import partial

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.engines.engine_errors import OutputLimitError
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_boxagent.serving import continuation, generation
from tokenroom_boxagent.serving.run import Run
from tokenroom_boxagent.serving.schemas.request_schemas import RequestSchemas
from tokenroom_boxagent.serving.tokenize import tokenize
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import CompletionResult
from tokenroom_protocol.work.tokenize import TokenizeRequest


async def serve(run: Run[CompletionResult], request: CompletionRequest) -> CompletionResult:
    card, job = run.card, run.dispatch.job
    defaults = generation.sampling_defaults(card)
    changes = {name: value for name, value in defaults.items() if getattr(request, name) is None}
    changes["stop"] = [stop for stop in request.stop or () if stop] or None
    request = request.model_copy(update=changes)
    if job is None or job.continues is None:
        return await (_complete_json if request.wants_json else _complete)(run, request)
    continuation.check(card, request, job)
    request = await _with_longer_prompt(card, request, job.continues.content)
    if rest := continuation.with_rest_of_limit(request, job.first_seq):
        result = await _complete(run, rest)
    else:
        read = await _count(card, request) or request.demand().prompt_tokens
        result = CompletionResult(finish_reason="length", usage=Usage(prompt_tokens=read))
    return continuation.join(job.continues, job.first_seq, result)


async def _complete_json(
    run: Run[CompletionResult], request: CompletionRequest
) -> CompletionResult:
    """Complete under a schema. A prompt has no place for advice, so a retry only narrows it."""
    schemas = await RequestSchemas.of(request, run.card)
    sent = schemas.applied_to(request)
    while True:
        result = await _complete(run, sent)
        if request.echo or result.finish_reason != "stop":  # neither is the JSON alone
            return result
        if not (fault := await schemas.fault_in_answer(result.content)):
            return result
        await schemas.narrow()
        if run.has_sent_text or (narrowed := schemas.applied_to(request)) == sent:
            raise schemas.broken_answer(fault)
        sent = narrowed


async def _complete(run: Run[CompletionResult], request: CompletionRequest) -> CompletionResult:
    started_at, count = time.monotonic(), partial(_count, run.card, request)
    limit = await generation.output_limit(run.card, request, count)
    # Engines refuse a limit of 0, or write a token anyway. So we ask for one, and drop it.
    only_reads = limit == 0 and not request.echo
    request = generation.with_limit(request, 1 if only_reads else limit)

    async def generate() -> PartialText:
        send = (lambda _: None) if only_reads else run.send
        output = PartialText(send, run.card.limits, run.note_progress)
        async with run.calling_engine(output) as engine:
            await engine.complete(run.card.engine_model, request, output)
            generation.check_finished(run.card, output)
        return output

    try:
        output = await generation.in_pool(run, request, count, generate)
    except OutputLimitError as error:
        raise error.fallback from None
    result = generation.timed(output.result(), output, started_at)
    if limit != 0:
        return result
    read = result.usage.prompt_tokens
    nothing = {"content": "", "logprobs": None} if only_reads else {}
    usage = Usage(prompt_tokens=read, total_tokens=read)
    return result.model_copy(update={"finish_reason": "length", "usage": usage, **nothing})


async def _with_longer_prompt(
    card: Card, request: CompletionRequest, written: str
) -> CompletionRequest:
    if isinstance(request.prompt, str):
        return request.model_copy(update={"prompt": request.prompt + written})
    # Some tokenizers put a space before a text, so the two parts are tokenized as one.
    text = (await tokenize(card, TokenizeRequest(tokenize=request.prompt))).text
    tokens = (await tokenize(card, TokenizeRequest(tokenize=text + written))).tokens
    return request.model_copy(update={"prompt": tokens})


async def _count(card: Card, request: CompletionRequest) -> int | None:
    if not isinstance(request.prompt, str):
        return len(request.prompt)
    if "tokenize" in card.engine_model.features:
        texts = [request.prompt, request.suffix or "", *(f.text for f in request.files or ())]
        with contextlib.suppress(TokenroomError):
            whole = TokenizeRequest(tokenize="".join(texts), add_special=True)
            return len((await tokenize(card, whole)).tokens)
    return None
