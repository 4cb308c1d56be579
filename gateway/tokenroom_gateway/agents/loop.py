"""The tool loop: asks the model, runs the tools that it calls, and asks again."""

import asyncio
import itertools
import time
from functools import partial

import structlog

from tokenroom_gateway.agents import react
from tokenroom_gateway.agents.agent import Assignment, with_system
from tokenroom_gateway.agents.tools import ToolOutput, cut
from tokenroom_gateway.agents.transcript import Transcript
from tokenroom_gateway.dialects.encoding import arguments_of
from tokenroom_gateway.left_out import placeholder
from tokenroom_protocol import errors, features
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import OnDelta
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, ChatResult, ToolCall

log = structlog.get_logger()

_SHORTEST_CUT = 200
_NO_FORMAT = {"response_format": None, "grammar": None}
_GAVE_UP = "I stopped before I was finished, because I reached my limit of {} turns (max_turns)."


class ToolLoop:
    """One run of an agent. Every turn is a request of its own, so it fails over like any other."""

    def __init__(
        self, assignment: Assignment, ask: react.Ask, transcript: Transcript, limits: Limits
    ) -> None:
        self.has_run_tools = False
        self.missing_tools: list[str] = []
        self._agent = assignment.agent
        self._is_named = assignment.is_named
        self._ask = partial(react.ask_in_text, ask) if assignment.calls_in_text else ask
        self._transcript = transcript
        self._limits = limits
        self._steps: list[tuple[ChatMessage, list[ToolOutput]]] = []
        """The model's turns so far, each with the outputs of its calls."""
        self._step_numbers = itertools.count()
        self._agent_tools: list[str] = []
        self._client_tools: set[str] = set()
        self._result_chars = limits.tool_result_chars
        self._shows_images = True

    async def with_tools(self, chat: ChatRequest) -> ChatRequest:
        """Add the agent's tools to a chat, unless it rules them out. The client's names win."""
        self._client_tools = {tool.function.name for tool in chat.tools or ()}
        if chat.tool_choice == "none" or chat.forces_call:
            return chat
        # Whoever names an agent expects its tools. Under `--agent`, chats must go on without.
        tools, self.missing_tools = await self._agent.tools(needs_some=self._is_named)
        tools = [tool for tool in tools if tool.function.name not in self._client_tools]
        self._agent_tools = [tool.function.name for tool in tools]
        if self.missing_tools:
            note = f"These tools are out of order right now: {', '.join(self.missing_tools)}."
            chat = with_system(chat, note, first=False)
        return chat.model_copy(update={"tools": [*tools, *(chat.tools or ())] or None})

    async def run(self, chat: ChatRequest) -> ChatResult:
        """Answer a chat that `with_tools` has returned."""
        try:
            async with asyncio.timeout(self._limits.agent_run_s):
                return await self._take_turns(chat)
        except TimeoutError:
            raise errors.RequestTimeoutError(
                f"The agent {self._agent.name!r} did not finish within "
                f"{self._limits.agent_run_s:g} s (limit agent_run_s)."
            ) from None

    async def _take_turns(self, chat: ChatRequest) -> ChatResult:
        transcript, max_turns = self._transcript, self._agent.config.max_turns
        # A required format would keep the model from calling tools, and other text would spoil it.
        has_format = bool(self._agent_tools and (chat.wants_json or chat.grammar))
        asked = chat.model_copy(update=_NO_FORMAT | {"stream": False}) if has_format else chat
        for turns_left in reversed(range(max_turns)):
            result = await self._take_turn(asked, None if has_format else transcript.on_delta)
            transcript.add_turn(result, shown=not has_format)
            for_client = [call for call in result.tool_calls if self._is_for_client(call)]
            # A turn that was cut off may hold half a call, or half of what the model meant to do.
            is_cut_off = result.finish_reason == "length"
            own = [] if is_cut_off else [c for c in result.tool_calls if c not in for_client]
            if own and (turns_left or for_client):
                await self._run_calls(result, own)
            if for_client:
                return transcript.result(for_client, result.finish_reason)
            if not own:
                return await self._finish(chat if has_format else None, result)
        transcript.say(_GAVE_UP.format(max_turns))
        return transcript.result([], "length" if has_format else "stop")

    async def _finish(self, with_format: ChatRequest | None, result: ChatResult) -> ChatResult:
        """End the run. If the answer needs a format, one more turn without tools writes it."""
        if with_format:
            chat = with_format.model_copy(update={"tool_choice": "none"})
            result = await self._take_turn(chat, self._transcript.on_delta)
            self._transcript.add_turn(result)
        return self._transcript.result([], result.finish_reason)

    def _is_for_client(self, call: ToolCall) -> bool:
        try:
            arguments_of(call)
        except errors.ModelError:
            return False  # as with `react`, where no box has checked it; the model may try again
        return call.function.name in self._client_tools

    async def _take_turn(self, chat: ChatRequest, on_delta: OnDelta | None) -> ChatResult:
        """Ask the model. If it cannot take in the tools' outputs, ask again with less of them."""
        while True:
            messages = [*chat.messages, *self.turns()]
            try:
                return await self._ask(chat.model_copy(update={"messages": messages}), on_delta)
            except (errors.BadRequestError, errors.ContextExceededError) as error:
                if features.lacking(error) == "tools" and self._agent_tools:
                    hint = f'Or give the agent {self._agent.name!r} kind = "react".'
                    raise errors.BadRequestError(f"{error.message} {hint}", error.details) from None
                if not self._shrink_outputs(error):
                    raise

    def _shrink_outputs(self, error: errors.TokenroomError) -> bool:
        outputs = [output for _, outputs in self._steps for output in outputs]
        if self._shows_images and any(output.images for output in outputs):
            self._shows_images = False
            return True
        longest = max((len(output.text) for output in outputs), default=0)
        longest = min(longest, self._result_chars)
        if longest <= _SHORTEST_CUT or not isinstance(error, errors.ContextExceededError):
            return False
        self._result_chars = max(longest // 2, _SHORTEST_CUT)
        return True

    def turns(self) -> list[ChatMessage]:
        """Return the calls so far and their outputs, as the messages that the model reads."""
        messages = []
        for turn, outputs in self._steps:
            messages.append(turn)
            for call, output in zip(turn.tool_calls or (), outputs, strict=True):
                text = self._text_of(output, self._result_chars)
                messages.append(ChatMessage(role="tool", content=text, tool_call_id=call.id))
            images = [{"type": "image_url", "image_url": url} for o in outputs for url in o.images]
            if images and self._shows_images:  # templates take images only from the user
                messages.append(ChatMessage(role="user", content=images))
        return messages

    def _text_of(self, output: ToolOutput, most: int) -> str:
        image = "[Image]" if self._shows_images else placeholder("Image")
        return "\n".join(filter(None, [cut(output.text, most), *[image] * len(output.images)]))

    async def _run_calls(self, result: ChatResult, calls: list[ToolCall]) -> None:
        """Run the calls one after the other, since their order may matter."""
        most, outputs = self._limits.tool_calls_per_turn, []
        for call in calls[:most]:
            step = {"number": next(self._step_numbers), "tool": call.function.name}
            self._transcript.show_step(**step, arguments=call.function.arguments)
            outputs.append(output := await self._run_call(call))
            text = self._text_of(output, self._limits.tool_result_chars)
            self._transcript.show_step(**step, output=text, isError=output.is_error)
        refusal = f"This call was not run. A turn may have {most} (limit tool_calls_per_turn)."
        outputs += [ToolOutput.error(refusal)] * len(calls[most:])
        turn = ChatMessage(
            role="assistant",
            content=result.content,
            reasoning_content=result.reasoning,
            tool_calls=calls,
        )
        self._steps.append((turn, outputs))

    async def _run_call(self, call: ToolCall) -> ToolOutput:
        name = call.function.name
        if name not in self._agent_tools and name not in self._client_tools:
            known = ", ".join([*self._agent_tools, *sorted(self._client_tools)]) or "none"
            return ToolOutput.error(f"There is no tool {shorten(name, 80)!r}. There are: {known}.")
        try:
            arguments = arguments_of(call)
        except errors.ModelError:
            return ToolOutput.error("The tool was not run: its arguments must be a JSON object.")
        self.has_run_tools, began = True, time.monotonic()
        output = await self._agent.call(name, arguments)
        ms = round((time.monotonic() - began) * 1000)
        log.debug("tool_called", agent=self._agent.name, tool=name, ms=ms, failed=output.is_error)
        return output
