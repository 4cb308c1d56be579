"""A gateway's agents, each with its system prompt, its defaults and its tool servers."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import structlog

from tokenroom_common.aliases import Aliases
from tokenroom_gateway.agents.config import AgentConfig, ChatDefaults, ServerConfig
from tokenroom_gateway.agents.hidden_turns import HiddenTurns
from tokenroom_gateway.agents.tools import ToolOutput, ToolServer
from tokenroom_gateway.http_errors import HttpError
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, Tool
from tokenroom_protocol.work.generation import REST_OF_CONTEXT
from tokenroom_protocol.work.kinds import CHAT

log = structlog.get_logger()

_RETRY_WAIT_S = 5
_NOT_FOR_AGENTS = ("completion", "infill", "tokenize")


class Agent:
    def __init__(self, name: str, config: AgentConfig, limits: Limits) -> None:
        self.name = name
        self.config = config
        self.servers = {
            server: _tool_server(name, server, table, limits)
            for server, table in config.servers.items()
        }
        self._routes = config.tool_names()

    @property
    def has_loop(self) -> bool:
        """Whether a chat with it may take several turns."""
        return bool(self.servers) or self.config.kind == "react"

    def describe(self, model: ModelInfo) -> ModelInfo:
        """Return the agent as a model, given the one that it runs on."""
        capabilities = model.capabilities
        if self.config.kind == "react":
            capabilities = sorted({*(capabilities or ()), "tools"})
        features = model.features and [f for f in model.features if f not in _NOT_FOR_AGENTS]
        fields = {"model": self.name, "capabilities": capabilities, "features": features}
        return model.model_copy(update=fields)

    def apply_to(self, chat: ChatRequest) -> ChatRequest:
        """Put the agent's system prompt before the client's, and fill in its defaults."""
        defaults = self.config.model_dump(include=set(ChatDefaults.model_fields), exclude_none=True)
        unset = {name for name in defaults if getattr(chat, name) is None}
        if chat.max_tokens == REST_OF_CONTEXT:  # what the dialects make of a missing limit
            unset.add("max_tokens")
        fields = {name: value for name, value in defaults.items() if name in unset}
        return with_system(chat.model_copy(update=fields), self.config.system)

    async def tools(self, *, needs_some: bool) -> tuple[list[Tool], list[str]]:
        """Return the tools to offer to the model, and the names of those that are missing."""
        servers = self.servers.values()
        await asyncio.gather(*(server.wait_for_first_try() for server in servers))
        if needs_some and servers and not self._known_tools():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_WAIT_S):
                    await asyncio.gather(*(server.try_again() for server in servers))
        if needs_some and servers and not self._known_tools():
            causes = " ".join(f"The server {n!r} {s.problem}." for n, s in self.servers.items())
            message = f"The agent {self.name!r} has none of its tools. {causes}"
            raise HttpError(503, "tools_unavailable", f"{message} The gateway's log says more.")
        known = self._known_tools()
        return list(known.values()), [name for name in self._routes if name not in known]

    def _known_tools(self) -> dict[str, Tool]:
        return {
            name: Tool(function=function.model_copy(update={"name": name}))
            for name, (server, tool) in self._routes.items()
            if (function := self.servers[server].functions.get(tool))
        }

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        server, tool = self._routes[name]
        return await self.servers[server].call(tool, arguments)


@dataclass(frozen=True)
class Assignment:
    """An agent, and the model on which it answers one request."""

    agent: Agent
    model: str | None
    is_named: bool
    """Whether the request names the agent. Otherwise `--agent` has chosen it."""
    calls_in_text: bool
    """Whether to use the ReAct format."""

    @property
    def shown_name(self) -> str | None:
        return self.agent.name if self.is_named else None


class Agents:
    def __init__(
        self, configs: Mapping[str, AgentConfig], default_agent: str | None, limits: Limits
    ) -> None:
        self.by_name = {name: Agent(name, config, limits) for name, config in configs.items()}
        self.default_agent = self.by_name[default_agent] if default_agent else None
        """The agent of `--agent`, for every chat that brings no tools."""
        self.hidden_turns = HiddenTurns(limits.agent_history_bytes)

    def model_name(self, agent: Agent, aliases: Aliases) -> str | None:
        """Return the name of an agent's model. Without one of its own, it takes the default."""
        has_default = aliases.exact(None) not in self.by_name
        return agent.config.model or (aliases.default if has_default else None)

    def describe(self, models: Mapping[str, ModelInfo], aliases: Aliases) -> dict[str, ModelInfo]:
        """Return the agents as models. Like an alias, one is listed only while its model is."""
        chat_models = [name for name, model in models.items() if model.can(CHAT.name)]
        only = chat_models[0] if len(chat_models) == 1 else None
        described = {}
        for agent in self.by_name.values():
            name = aliases.exact(name) if (name := self.model_name(agent, aliases)) else only
            if name and (model := models.get(name) or models.get(aliases.by_pattern(name) or "")):
                described[agent.name] = agent.describe(model)
        return described

    async def run(self) -> None:
        """Keep all tool servers running, until cancelled."""
        async with asyncio.TaskGroup() as group:
            for agent in self.by_name.values():
                model, tools = agent.config.model, len(agent.config.tool_names())
                log.info("agent_configured", agent=agent.name, model=model, tools=tools)
                for server in agent.servers.values():
                    group.create_task(server.run())
            await asyncio.Future()


def with_system(chat: ChatRequest, text: str, *, first: bool = True) -> ChatRequest:
    """Add text to the start or the end of the system prompt. Many templates take only one."""
    if not text:
        return chat
    messages, texts = chat.messages, [text]
    if messages[0].role == "system" and isinstance(old := messages[0].content, str):
        messages, texts = messages[1:], [text, old] if first else [old, text]
    system = ChatMessage(role="system", content="\n\n".join(texts))
    return chat.model_copy(update={"messages": [system, *messages]})


def _tool_server(agent: str, name: str, config: ServerConfig, limits: Limits) -> ToolServer:
    try:
        from tokenroom_gateway.agents.servers.mcp_server import McpServer
    except ImportError:
        raise SetupError(
            f"The servers of the agent {agent!r} need an extra: "
            "pip install '.[agents]' in the clone."
        ) from None
    return McpServer(agent, name, config, limits)
