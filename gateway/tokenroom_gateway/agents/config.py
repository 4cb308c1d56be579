"""Reads and checks the `[agents.NAME]` tables of `config.toml`."""

import difflib
import json
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from tokenroom_common.aliases import Aliases
from tokenroom_common.settings import CommaSeparated, Integer, SingleLine, UserPath
from tokenroom_protocol.text import first_fault, shorten
from tokenroom_protocol.wire import NAME_CHARS

_Name = Annotated[SingleLine, Field(max_length=NAME_CHARS)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Number = Annotated[float, Field(allow_inf_nan=False)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key, list(cls.model_fields), n=1)
                fix = f"did you mean {close[0]}" if close else f"use {', '.join(cls.model_fields)}"
                raise ValueError(f"has the unknown key {shorten(key, 60)!r} ({fix})")
        return table


class ServerConfig(_Table):
    """One MCP server, and those of its tools that the agent may call."""

    command: list[str] | None = Field(default=None, min_length=1)
    cwd: UserPath | None = None
    env: dict[SingleLine, str] = {}
    url: SingleLine | None = None
    headers: dict[SingleLine, SingleLine] = {}
    tools: Annotated[list[_Name], CommaSeparated] = []

    @field_validator("command", mode="before")
    @classmethod
    def _split_like_a_shell(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("url")
    @classmethod
    def _http_url(cls, url: str) -> str:
        if not (re.fullmatch(r"https?://\S+", url) and urlsplit(url).hostname):
            raise ValueError("should look like http://127.0.0.1:9000/mcp")
        return url

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("needs either a `command` or a `url`")
        if self.url and (self.env or self.cwd):
            raise ValueError("has a `url`, so it takes `headers`, but no `env` or `cwd`")
        if self.command and self.headers:
            raise ValueError("has a `command`, so it takes `env`, but no `headers`")
        if not self.tools:
            raise ValueError('needs the tools that the agent may call, as in tools = ["lamp_on"]')
        return self


class ChatDefaults(_Table):
    """The options that an agent sets where a request leaves them out."""

    max_tokens: Annotated[Integer, Field(gt=0, lt=2**31)] | None = None
    temperature: Annotated[_Number, Field(ge=0)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Number | None = None
    frequency_penalty: _Number | None = None
    repeat_penalty: _Number | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None


class AgentConfig(ChatDefaults):
    model: _Name | None = None
    kind: Literal["simple", "orchestrator", "react"] = "orchestrator"
    system: str = ""
    max_turns: Annotated[Integer, Field(gt=0, le=100)] = 8
    servers: dict[Annotated[_Name, Field(pattern=r"^[\w-]+$")], ServerConfig] = {}

    @field_validator("servers", mode="before")
    @classmethod
    def _named_servers(cls, servers: object) -> object:
        if not isinstance(servers, dict) or not all(isinstance(s, dict) for s in servers.values()):
            raise ValueError("should hold a table for each, such as [agents.NAME.servers.lamps]")
        return servers

    @model_validator(mode="after")
    def _usable_tools(self) -> Self:
        if self.kind == "simple" and self.servers:
            raise ValueError('is "simple", which calls no tools: choose "orchestrator" or "react"')
        if len(self.tool_names()) < sum(len(set(s.tools)) for s in self.servers.values()):
            raise ValueError("would have two tools of one name: rename one of its servers")
        return self

    def tool_names(self) -> dict[str, tuple[str, str]]:
        """Map each name that the model sees to a server and its tool.

        If two servers have a tool of one name, both get their server's name as a prefix.
        """
        pairs = [
            (name, tool) for name, s in self.servers.items() for tool in dict.fromkeys(s.tools)
        ]
        uses = Counter(tool for _, tool in pairs)
        return {f"{name}_{tool}" if uses[tool] > 1 else tool: (name, tool) for name, tool in pairs}


def from_tables(tables: object, prefix: str = "") -> dict[str, AgentConfig]:
    """Return the agents by name. An unquoted name such as jarvis1.5 arrives as nested tables."""
    try:
        tables = json.loads(tables) if isinstance(tables, str) else tables
    except ValueError:
        tables = None
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ValueError("should hold a table for each agent, such as [agents.NAME]")
    agents: dict[str, AgentConfig] = {}
    for key, table in tables.items():
        name = prefix + key
        if table and all(_continues_name(key, value) for key, value in table.items()):
            agents |= from_tables(table, f"{name}.")
        else:
            agents[name] = _read_agent(name, table)
    return agents


def _continues_name(key: str, value: object) -> bool:
    return isinstance(value, dict) and not difflib.get_close_matches(key, ["servers"])


def _read_agent(name: str, table: dict[str, Any]) -> AgentConfig:
    shown = repr(shorten(name, 80))
    if not 0 < len(name) <= NAME_CHARS or name != name.strip() or not name.isprintable():
        raise ValueError(f"{shown} cannot be a model's name")
    try:
        return AgentConfig.model_validate(table)
    except ValidationError as error:
        path, reason = first_fault(error)
        if path.endswith("[key]"):
            reason = "should have only letters, digits, _ and - in its name"
        path = path.removesuffix(".[key]")
        raise ValueError(f"{f'{path} of ' if path else ''}{shown} {reason}") from None


def check_names(agents: Mapping[str, AgentConfig], aliases: Aliases) -> None:
    """Refuse names that would be ambiguous, or that would make one agent ask another."""
    for name, agent in agents.items():
        model = agent.model and aliases.exact(agent.model)
        if name in aliases.targets:
            raise ValueError(f"{name!r} is also an alias: rename one of them")
        if model != name and model in agents:
            raise ValueError(f"the model of {name!r} is the agent {model!r}: name a model")
        if model != name and name in (*aliases.fallbacks, *aliases.fallbacks.values()):
            raise ValueError(f"{name!r} is among the fallbacks: name its model there instead")
