"""Checks a chat's answer against its schemas and its `tool_choice`, and asks again if need be."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import orjson

from tokenroom_boxagent.engines.ollama import Ollama
from tokenroom_boxagent.engines.rewording import unknown_tool
from tokenroom_boxagent.output.json_path import text
from tokenroom_boxagent.serving import call_as_json
from tokenroom_boxagent.serving.run import Run
from tokenroom_boxagent.serving.schemas.request_schemas import RequestSchemas, uses_llama_grammar
from tokenroom_protocol.errors import BadRequestError, ContextExceededError, ModelError
from tokenroom_protocol.jobs import Continuation
from tokenroom_protocol.work.base import Delta, OnDelta
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, ChatResult, ToolCall
from tokenroom_protocol.work.generation import ResponseFormat

_RETRIES = 2
_MOST_PROSE_CHARS = 80  # before a forced call; llama-server would allow it without end
_ANY_OBJECT = ResponseFormat(
    type="json_schema", json_schema={"name": "answer", "schema": {"type": "object"}}
)
_REFUSES_START = "Failed to initialize samplers"  # llama-server, if begun text breaks the grammar
_REFUSES_SCHEMA = re.compile("schema|grammar", re.IGNORECASE)


@dataclass(frozen=True)
class Ask:
    """One request to the engine, on the way to an answer."""

    request: ChatRequest
    send: OnDelta
    begun: Continuation | None = None
    """What another card wrote."""
    json_is_call: bool | None = None
    """Whether a call in plain JSON counts as one. By default it does, unless JSON is wanted."""


Generate = Callable[[Ask], Awaitable[ChatResult]]


class _ProseError(Exception):
    """The model writes text where it has to call a tool."""


async def answer(run: Run[ChatResult], first: Ask, generate: Generate) -> ChatResult:
    """Return an answer that fits the request or was cut off, or raise ModelError."""
    schemas = await RequestSchemas.of(first.request, run.card)
    return await _CheckedAnswer(run, first, generate, schemas).get()


class _CheckedAnswer:
    """One answer and its retries. The first try streams; a later one is sent when it is whole."""

    def __init__(
        self, run: Run[ChatResult], first: Ask, generate: Generate, schemas: RequestSchemas
    ) -> None:
        self._run, self._first, self._generate, self._schemas = run, first, generate, schemas
        self._request = first.request
        self._has_grammar = uses_llama_grammar(run.card)
        self._simplify = False
        self._prose_chars = 0
        self._sent_reasoning: list[str] = []

    async def get(self) -> ChatResult:
        if self._request.forces_call:
            result = await self._forced_call()
        else:
            result = await self._call_instead_of_json() or await self._free_answer()
        if not result.tool_calls:
            return result
        calls = [await self._checked_call(call) for call in result.tool_calls]
        return result.model_copy(update={"tool_calls": calls})

    async def _call_instead_of_json(self) -> ChatResult | None:
        """Return the model's tool calls, if it may answer in JSON or call a tool, and does call.

        A grammar for the JSON would rule out every call, so we first ask without it.
        """
        request = self._request
        may_call = request.tools and request.tool_choice != "none"
        if not (self._has_grammar and may_call and request.wants_json):
            return None
        if self._schemas.for_answer is None:  # beside tools, engines enforce only a schema
            with_schema = request.model_copy(update={"response_format": _ANY_OBJECT})
            self._first = replace(self._first, request=with_schema)
        if self._first.begun or request.messages[-1].role == "assistant":
            return None  # the JSON has begun
        free = request.model_copy(update={"response_format": None})
        try:
            result = await self._ask(Ask(free, self._stop_at_prose, json_is_call=False))
        except _ProseError:
            return None
        names = [tool.function.name for tool in request.tools or ()]
        if (calls := _only_calls_to(names, result)) is None:
            return None
        self._request = free  # in case a call must be made again
        return self._deliver(calls.model_copy(update={"content": "", "logprobs": None}))

    async def _free_answer(self) -> ChatResult:
        result = await self._ask(self._first)
        if self._schemas.for_answer is None:
            return result
        begun, last = self._first.begun, self._request.messages[-1]
        start = "".join(last.texts) if last.role == "assistant" else ""
        start += begun.content if begun else ""
        if not (fault := await self._fault_in(result, start)):
            return result
        # We cannot ask again once the client has text: streamed by us, or begun by itself.
        for tries_left in reversed(range(0 if start or self._has_sent(result) else _RETRIES)):
            schema = orjson.dumps(self._schemas.for_answer).decode()
            advice = f"That is invalid: {fault}. Answer again, in JSON for this schema: {schema}"
            said = ChatMessage(role="assistant", content=result.content)
            turns = [said, ChatMessage(role="user", content=advice)]
            if (again := await self._retry(turns, None, narrow=not tries_left)) is None:
                break
            result = again
            if not (fault := await self._fault_in(result, "")):
                return self._deliver(result)
        raise self._schemas.broken_answer(fault or "")

    def _has_sent(self, result: ChatResult) -> bool:
        return self._request.stream and bool(result.content)

    async def _fault_in(self, result: ChatResult, start: str) -> str | None:
        if result.finish_reason != "stop":
            return None
        fault = await self._schemas.fault_in_answer(start + result.content)
        if fault and start and not self._first.begun:  # some engines start a begun answer afresh
            return await self._schemas.fault_in_answer(result.content) and fault
        return fault

    async def _forced_call(self) -> ChatResult:
        request = self._request
        names = [tool.function.name for tool in request.tools or ()]
        if named := text(request.tool_choice, "function", "name"):
            if named not in names:
                raise unknown_tool(named)
            names = [named]
        if self._has_grammar:  # its schema would rule out a call
            request = request.model_copy(update={"response_format": None})
        first = replace(self._first, request=request, send=self._send_only_reasoning)
        # The model's own form of a call is best, and lets it think first. Ollama cannot force it.
        result = None
        if not isinstance(self._run.card.engine, Ollama):
            try:
                result = _only_calls_to(names, await self._ask(first))
            except _ProseError:
                result = None
        if result is None and self._has_grammar:
            quiet = Ask(request, self._send_nothing)
            result = _only_calls_to(names, await self._ask(quiet, as_json=names), is_json=True)
        if result is None:
            raise ModelError(
                "The model answered without the tool call that `tool_choice` demands. "
                "Ask for the call in the prompt too, or use another model."
            )
        return self._deliver(result)

    async def _checked_call(self, call: ToolCall) -> ToolCall:
        """Return the call, or a new one to the same tool if its arguments break the schema."""
        name, is_forced = call.function.name, self._request.forces_call
        for tries_left in reversed(range(_RETRIES + 1)):
            fault = await self._schemas.fault_in_call(call.function, is_forced=is_forced)
            if not fault:
                return call
            advice = f"Invalid arguments: {fault}. Call the tool again."
            turns = [
                ChatMessage(role="assistant", tool_calls=[call]),
                ChatMessage(role="tool", tool_call_id=call.id, content=advice),
            ]
            as_json = [name] if self._has_grammar else None
            result = tries_left and await self._retry(turns, as_json, narrow=tries_left == 1)
            again = [c for c in result.tool_calls if c.function.name == name] if result else []
            if not again:
                break
            call = call.model_copy(update={"function": again[0].function})
        raise ModelError(
            f"The model's arguments for the tool {name!r} break its schema: {fault}. "
            "Explain that rule in the tool's description, or use another model."
        )

    async def _retry(
        self, turns: list[ChatMessage], as_json: list[str] | None, *, narrow: bool
    ) -> ChatResult | None:
        """Ask with these turns added. Return None if the context has no room for them."""
        if narrow and self._has_grammar:
            await self._schemas.narrow()
        request = self._request.model_copy(update={"messages": [*self._request.messages, *turns]})
        try:
            return await self._ask(Ask(request, self._send_nothing), as_json=as_json)
        except ContextExceededError:
            return None

    async def _ask(self, ask: Ask, as_json: list[str] | None = None) -> ChatResult:
        """Generate. With `as_json`, the grammar allows only a call to one of these tools."""
        request = self._schemas.applied_to(ask.request, simplify=self._simplify)
        if as_json:
            forced = call_as_json.forcing(request, as_json)
            return await self._generate(replace(ask, request=forced, json_is_call=True))
        if ask is self._first and request.stream:
            ask = replace(ask, send=self._send)
        try:
            return await self._generate(replace(ask, request=request))
        except ModelError as error:
            is_begun = request.wants_json and request.messages[-1].role == "assistant"
            if is_begun and _REFUSES_START in error.message:
                raise BadRequestError(
                    "The last message begins an answer that does not fit `response_format`. "
                    "Correct it, or leave it out.",
                    {"param": "messages"},
                ) from None
            is_refusal = error.engine_status and _REFUSES_SCHEMA.search(error.message)
            simpler = self._schemas.applied_to(ask.request, simplify=True)
            if not is_refusal or self._run.has_sent_text or simpler == request:
                raise
        self._simplify = True
        return await self._generate(replace(ask, request=simpler))

    def _send(self, delta: Delta) -> None:
        if delta.reasoning and self._request.stream:
            self._sent_reasoning.append(delta.reasoning)
        self._first.send(delta)

    def _send_only_reasoning(self, delta: Delta) -> None:
        if delta.reasoning:
            self._send(Delta("", delta.reasoning))
        self._stop_at_prose(delta)

    def _stop_at_prose(self, delta: Delta) -> None:
        self._run.note_progress()
        self._prose_chars += len(delta.content)
        if self._has_grammar and self._prose_chars > _MOST_PROSE_CHARS:
            raise _ProseError

    def _send_nothing(self, _: Delta) -> None:
        self._run.note_progress()

    def _deliver(self, result: ChatResult) -> ChatResult:
        """Send a result that was held back. If reasoning was streamed before, keep that instead."""
        delta = result.as_delta()
        if self._sent_reasoning or self._first.begun:
            result = result.model_copy(update={"reasoning": "".join(self._sent_reasoning) or None})
            delta = replace(delta, reasoning="")
        if delta.content or delta.reasoning:
            self._first.send(delta)
        return result


def _only_calls_to(
    names: list[str], result: ChatResult, *, is_json: bool = False
) -> ChatResult | None:
    """Return the result if it has such a call, or was cut off on the way to one."""
    changes: dict[str, Any] = {"content": "", "logprobs": None} if is_json else {}
    calls = [call for call in result.tool_calls if call.function.name in names]
    is_cut_off = result.finish_reason == "length" and (is_json or not result.content.strip())
    if not calls and not is_cut_off:
        return None
    return result.model_copy(update=changes | {"tool_calls": calls})
