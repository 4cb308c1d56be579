"""Decides whether an agent answers a request, and runs it for the request's caller."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar, cast

from tokenroom_gateway.agents import react
from tokenroom_gateway.agents.agent import Agent, Assignment
from tokenroom_gateway.agents.loop import ToolLoop
from tokenroom_gateway.agents.transcript import Transcript
from tokenroom_gateway.caller import Caller
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, ChatResult
from tokenroom_protocol.work.count import CountRequest
from tokenroom_protocol.work.kinds import CHAT

_Work = TypeVar("_Work", bound=Work[Any])


async def run(caller: Caller, work: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
    """Run work through an agent if one is meant, and otherwise straight on its model."""
    if not caller.app.agents.by_name or not (assignment := await _assign(caller, work)):
        return await caller.run(work, on_delta)
    with caller.acting_for_agent(assignment.shown_name):
        if isinstance(work, CountRequest):
            chat = await _first_turn(caller, assignment, work.chat)
            count = work.model_copy(update={"model": chat.model, "chat": chat})
            return cast(AnyResult, await caller.run(count))
        assert isinstance(work, ChatRequest)
        return cast(AnyResult, await _answer(caller, assignment, work, on_delta))


@contextlib.asynccontextmanager
async def for_choices(caller: Caller, works: Sequence[_Work]) -> AsyncIterator[Sequence[_Work]]:
    """Yield the prompts of which to write several choices, as an agent would send them."""
    if not caller.app.agents.by_name or not (assignment := await _assign(caller, works[0])):
        yield works
        return
    if assignment.agent.has_loop:
        raise BadRequestError(
            f"The agent {assignment.agent.name!r} writes one answer at a time, since each would "
            "run its tools again. Leave `n` out.",
            {"param": "n"},
        )
    assert isinstance(works[0], ChatRequest)
    with caller.acting_for_agent(assignment.shown_name):
        yield [cast(_Work, _prepared(assignment, works[0]))]


async def _assign(caller: Caller, work: Work[Any]) -> Assignment | None:
    agents, chat = caller.app.agents, work.chat if isinstance(work, CountRequest) else work
    name = await caller.name_meant_by(work)
    if agent := agents.by_name.get(name or ""):
        if isinstance(chat, ChatRequest):
            if (model := await caller.model_of(agent)) is None:
                await _check_only_one_model(caller, agent)
            return Assignment(agent, model, True, agent.config.kind == "react")
        # An agent may have its model's name, or be the default. Other work then gets the model.
        if await caller.model_of(agent) == name or not (work.model or caller.limited_key):
            return None
        message = f"{name!r} is an agent, which answers only chats. Name a model instead."
        raise BadRequestError(message, {"param": "model"})
    agent = agents.default_agent
    if agent and isinstance(chat, ChatRequest) and not chat.tools and caller.may_use(agent.name):
        model, in_text = name or await caller.model_of(agent), agent.config.kind == "react"
        if agent.servers and not in_text:  # the request may name any model
            in_text = await caller.app.resolver.seems_to_lack(model, "tools")
        return Assignment(agent, model, False, in_text)
    return None


async def _check_only_one_model(caller: Caller, agent: Agent) -> None:
    """Refuse an agent without a model if there is a choice. The bridge's error would list all."""
    listed = await caller.app.resolver.list_models()
    if sum(model.can(CHAT.name) for model in listed.values()) > 1:
        raise BadRequestError(
            f"The room has several models, and the agent {agent.name!r} names none. "
            "Give it a `model` in the gateway's config.toml."
        )


def _prepared(assignment: Assignment, chat: ChatRequest) -> ChatRequest:
    return assignment.agent.apply_to(chat).model_copy(update={"model": assignment.model})


async def _first_turn(caller: Caller, assignment: Assignment, chat: ChatRequest) -> ChatRequest:
    """Return what the model would read first, to count its tokens."""
    loop = ToolLoop(assignment, caller.run, Transcript(None), caller.app.limits)
    chat = await loop.with_tools(_prepared(assignment, chat))
    return react.as_text_chat(chat) if assignment.calls_in_text else chat


async def _answer(
    caller: Caller, assignment: Assignment, asked: ChatRequest, on_delta: OnDelta | None
) -> ChatResult:
    agent, hidden_turns = assignment.agent, caller.app.agents.hidden_turns
    if not agent.has_loop:
        return await caller.run(_prepared(assignment, asked), on_delta)

    asker = f"{caller.owner} {caller.requester} {agent.name}"
    fields = {"messages": hidden_turns.restore(asker, asked.messages), "top_logprobs": None}
    loop = ToolLoop(assignment, caller.run, Transcript(on_delta), caller.app.limits)
    chat = _prepared(assignment, asked.model_copy(update=fields | {"logprobs": None}))
    chat = await loop.with_tools(chat)
    for name in loop.missing_tools + (["logprobs"] if asked.logprobs else []):
        caller.left_out.add(name)
    try:
        result = await loop.run(chat)
    finally:
        caller.must_not_retry = loop.has_run_tools
    if result.tool_calls:
        turns = list(map(_without_answer_text, loop.turns()))
        hidden_turns.remember(asker, asked.messages, result.tool_calls, turns)
    return result


def _without_answer_text(turn: ChatMessage) -> ChatMessage:
    """The client has the text of all turns, and sends it again with its calls."""
    fields = {"content": "", "reasoning_content": None}
    return turn.model_copy(update=fields) if turn.role == "assistant" else turn
