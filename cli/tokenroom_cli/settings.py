"""Declares and validates every setting of the command line. docs/settings.md describes them."""

import re
import socket
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from tokenroom_cli.model_options import from_tables
from tokenroom_common.settings import (
    RELAY_PORT,
    CommaSeparated,
    Host,
    HostToDial,
    Integer,
    Port,
    PublicKey,
    RoomSettings,
    SingleLine,
    UserPath,
    table_as_entries,
)
from tokenroom_gateway.agents import config as agent_config
from tokenroom_gateway.monitoring.prices import Price, Prices
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.wire import NAME_CHARS

GATEWAY_PORT = 8099
BOX_PORT = 8081
LLAMA_RELEASES = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
WHISPER_RELEASES = "https://api.github.com/repos/ggml-org/whisper.cpp/releases"


def _named_source(entry: str) -> str:
    name, _, source = (part.strip() for part in entry.partition("="))
    if not name or not source or len(name) > NAME_CHARS:
        raise ValueError("should be NAME=SOURCE, such as qwen=hf:Qwen/Qwen3-8B-GGUF:Q4_K_M")
    return f"{name}={source}"


def _price(entry: str) -> str:
    name, _, figures = (part.strip() for part in entry.rpartition("="))
    number = r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*"
    if not (match := re.fullmatch(f"{number}/{number}", figures)) or len(name) > NAME_CHARS:
        raise ValueError(
            "should be INPUT/OUTPUT or MODEL=INPUT/OUTPUT, per million tokens and with decimal "
            "points, such as qwen*=0.2/0.6"
        )
    return f"{name or '*'}={match[1]}/{match[2]}"


def _channel(entry: str) -> str:
    if not (match := re.fullmatch(r"(\w[\w.@ -]{0,63}?)\s*=\s*(\w[\w+-]*://\S.*)", entry)):
        raise ValueError("should be NAME=URL, such as phone=ntfy://HOST/TOPIC")
    return f"{match[1]}={match[2]}"


def _channel_entries(value: object) -> object:
    """Split a list of channels. A URL may contain commas, so split only before the next name."""
    if isinstance(value, str):
        return re.split(r",\s*(?=(?:[\w.@ -]+=\s*)?\w[\w+-]*://)", value.strip(", "))
    return table_as_entries(value)


def _path_entries(value: object) -> object:
    """Split a list of folders at commas, like other lists, or at colons, like PATH."""
    if isinstance(value, str):
        entries = (entry.strip(": ") for entry in re.split(r",|:(?=[/~.])", value))
        return [entry for entry in entries if entry]
    return value


def _distinct_names(entries: list[str]) -> list[str]:
    if len({entry.partition("=")[0] for entry in entries}) < len(entries):
        raise ValueError("should give each name once")
    return entries


def _nats_url(url: str) -> str:
    if not re.fullmatch(r"(nats|tls)://\S+", url):
        raise ValueError("should look like nats://HOST:4222")
    return url


def _release_list(value: object) -> str:
    url = str(value).strip()
    if url.lower() in ("off", "false"):
        return "off"
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#]*)?", url):
        raise ValueError(f"should be off, or an address like {LLAMA_RELEASES}")
    return url


Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Positive = Annotated[Integer, Field(gt=0, lt=2**31)]
TableAsEntries = BeforeValidator(lambda value: table_as_entries(value))
NamedSource = Annotated[SingleLine, AfterValidator(_named_source)]
PriceEntry = Annotated[SingleLine, AfterValidator(_price)]
NatsUrl = Annotated[SingleLine, AfterValidator(_nats_url)]


class Settings(RoomSettings):
    """The settings of all roles, in groups: general, relay, forwarder, bridge, box, HTTP, usage."""

    refuses_unknown_names: ClassVar[bool] = True

    cache: UserPath = Field(default_factory=lambda: platformdirs.user_cache_path("tokenroom"))
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowercase] = "info"
    log_format: Annotated[Literal["text", "json"], Lowercase] = "text"

    relay_host: Host = "127.0.0.1"
    relay_port: Port = RELAY_PORT
    relay_names: Annotated[list[HostToDial], CommaSeparated] = []
    nats: Annotated[list[NatsUrl], CommaSeparated] = Field(default=[], repr=False)
    relay_open: bool = False
    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None
    via: str | None = Field(default=None, repr=False)

    forward_host: Host = "0.0.0.0"
    forward_port: Port = RELAY_PORT

    policy: Annotated[Literal["least-in-flight", "earliest-finish"], Lowercase] = "least-in-flight"

    node: Annotated[SingleLine, Field(max_length=NAME_CHARS)] = Field(
        default_factory=socket.gethostname
    )
    models: Annotated[list[NamedSource], CommaSeparated, TableAsEntries] = []
    model_options: Annotated[
        dict[str, ModelOptions], BeforeValidator(lambda value: from_tables(value))
    ] = {}
    engines: Annotated[list[SingleLine], CommaSeparated] = []
    engine_api_key: SingleLine | None = Field(default=None, repr=False)
    llama_server: UserPath | None = None
    llama_releases: Annotated[SingleLine, BeforeValidator(_release_list)] = LLAMA_RELEASES
    whisper_server: UserPath | None = None
    whisper_releases: Annotated[SingleLine, BeforeValidator(_release_list)] | None = None
    allow_spill: bool = False
    ctx: Positive | None = None
    slots: Positive | None = None
    threads: Positive | None = None
    cpu_cards: Annotated[Integer, Field(ge=0, le=64)] | None = None
    model_dir: UserPath | None = None
    model_paths: Annotated[list[UserPath], BeforeValidator(_path_entries)] = []
    find_models: bool = True
    operator_keys: Annotated[list[PublicKey], CommaSeparated] = []
    trust_room: bool = False
    yield_gpu: bool = False
    sleep_after: Annotated[float, Field(gt=0, lt=2**31)] | None = None
    sleep_command: SingleLine | None = Field(default=None, repr=False)
    box_host: Host = "127.0.0.1"
    box_port: Port | None = None

    gateway_host: Host = "127.0.0.1"
    gateway_port: Port = GATEWAY_PORT
    wrapper_api_key: SingleLine | None = Field(default=None, repr=False)
    allow_keyless: bool = False
    allowed_hosts: Annotated[list[Host], CommaSeparated] = []
    check_host: bool = False
    allowed_origins: Annotated[list[SingleLine], CommaSeparated] = []
    agents: Annotated[
        dict[str, agent_config.AgentConfig],
        BeforeValidator(lambda value: agent_config.from_tables(value)),
    ] = Field(default={}, repr=False)
    agent: SingleLine | None = None

    prices: Annotated[list[PriceEntry], CommaSeparated, TableAsEntries] = []
    currency: Annotated[SingleLine, Field(max_length=16)] = "USD"
    channels: Annotated[
        list[Annotated[SingleLine, AfterValidator(_channel)]],
        BeforeValidator(_channel_entries),
        AfterValidator(_distinct_names),
    ] = Field(default=[], repr=False)

    @field_validator("agents")
    @classmethod
    def _distinct_agent_names(
        cls, agents: dict[str, agent_config.AgentConfig], info: ValidationInfo
    ) -> dict[str, agent_config.AgentConfig]:
        agent_config.check_names(agents, cls.model_construct(**info.data).model_aliases)
        return agents

    @field_validator("agent", mode="before")
    @classmethod
    def _not_a_table(cls, name: object) -> object:
        if isinstance(name, dict):
            raise ValueError("should be a name. An agent's table is [agents.NAME], with an s")
        return name

    @field_validator("agent")
    @classmethod
    def _known_agent(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None and name not in (agents := info.data.get("agents", [name])):
            known = f"one of {', '.join(agents)}" if agents else "an agent"
            raise ValueError(f"should be {known}. Add [agents.{name}] to config.toml")
        return name

    @property
    def channel_urls(self) -> dict[str, str]:
        return {name: url for name, _, url in (entry.partition("=") for entry in self.channels)}

    @property
    def cloud_prices(self) -> Prices:
        by_name = {}
        for name, _, figures in (entry.rpartition("=") for entry in self.prices):
            for_input, for_output = map(float, figures.split("/"))
            by_name[name] = Price(for_input, for_output)
        return Prices(by_name, self.currency)

    @property
    def named_sources(self) -> list[tuple[str, str]]:
        return [(name, source) for name, _, source in (m.partition("=") for m in self.models)]

    @property
    def model_folder(self) -> Path:
        return (self.model_dir or self.cache / "models").absolute()
