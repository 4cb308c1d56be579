"""Defines and validates the settings that every peer needs: its room, relays and limits."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, cast
from urllib.parse import parse_qs, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tokenroom_common import fallbacks, setting_sources
from tokenroom_common.aliases import Aliases
from tokenroom_common.hostnames import host_and_port, is_loopback
from tokenroom_common.os_errors import plain_reason
from tokenroom_common.setting_sources import Layer
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import first_fault
from tokenroom_protocol.wire import NAME_CHARS

RELAY_PORT = 8444
_PIN = re.compile("sha256=[0-9a-fA-F]{64}")


def _split(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise ValueError("should have no control characters or line breaks")
    return value


def _relay_url(url: str) -> str:
    url = url.replace("http", "ws", 1) if url.startswith(("http://", "https://")) else url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("ws", "wss") and parts.port != 0
        valid = valid and bool((parts.hostname or "").encode("idna")) and " " not in url
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("should look like wss://HOST:PORT or ws://127.0.0.1:8444")
    if parts.fragment and not (parts.scheme == "wss" and _PIN.fullmatch(parts.fragment)):
        raise ValueError("may end only in #sha256= and a certificate's fingerprint, with wss")
    return url


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _alias(entry: str) -> str:
    name, _, model = (part.strip() for part in entry.partition("="))
    if not (0 < len(name) <= NAME_CHARS and 0 < len(model) <= NAME_CHARS):
        raise ValueError("should be NAME=MODEL, such as gpt-4o=qwen3-8b")
    return f"{name}={model}"


def _alias_targets(entries: list[str]) -> dict[str, str]:
    return {name: model for name, _, model in (entry.partition("=") for entry in entries)}


def table_as_entries(value: object, path: str = "") -> object:
    """Turn a TOML table into `NAME=VALUE` entries, as a variable would list them.

    TOML reads an unquoted name such as qwen2.5 as a table within the table.
    """
    if not isinstance(value, dict):
        return [f"{path[:-1]}={value}"] if path else value
    entries = (table_as_entries(inner, f"{path}{name}.") for name, inner in value.items())
    return [entry for group in entries for entry in cast(list[str], group)]


def _host(host: str) -> str:
    if any(char in host for char in "/ @?#") or host.count(":") == 1:
        raise ValueError("should be only a host name or an IP address, without scheme or port")
    return host.strip("[]")


def _can_be_looked_up(host: str) -> str:
    try:
        host.encode("idna")  # as a lookup does, which would not raise an OSError
    except UnicodeError:
        raise ValueError("should have 1 to 63 valid characters between dots") from None
    return host


def _public_key(key: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_-]{43}", key):
        raise ValueError("should be a key of 43 characters, as `tokenroom join` saves it")
    return key


CommaSeparated = BeforeValidator(_split)
SingleLine = Annotated[str, Field(min_length=1), AfterValidator(_one_line)]
Host = Annotated[SingleLine, AfterValidator(_host)]
HostToDial = Annotated[Host, AfterValidator(_can_be_looked_up)]
Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
RelayUrl = Annotated[SingleLine, AfterValidator(_relay_url)]
PublicKey = Annotated[str, AfterValidator(_public_key)]
FallbackEntry = Annotated[SingleLine, AfterValidator(fallbacks.checked_entry)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class RoomSettings(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)

    # The client library shares `.env` and `config.toml` with the roles, which have more settings.
    refuses_unknown_names: ClassVar[bool] = False

    home: Path
    rvs_url: Annotated[list[RelayUrl], CommaSeparated] = Field(default=[], repr=False)
    rvs_host: Host | None = None
    rvs_port: Port | None = None
    rvs_tls: bool | None = None
    rvs_token: Annotated[list[SingleLine], CommaSeparated] = Field(default=[], repr=False)
    rvs_ca_file: UserPath | None = None
    limits: Limits = Limits()
    default_model: Annotated[SingleLine, Field(max_length=NAME_CHARS)] | None = None
    aliases: Annotated[
        list[Annotated[SingleLine, AfterValidator(_alias)]],
        CommaSeparated,
        BeforeValidator(lambda value: table_as_entries(value)),
    ] = []
    fallbacks: Annotated[
        list[FallbackEntry], CommaSeparated, BeforeValidator(lambda value: table_as_entries(value))
    ] = []
    fallback_after: (
        Annotated[float, BeforeValidator(_not_a_boolean), Field(gt=0, lt=2**31)] | None
    ) = None

    @field_validator("fallbacks")
    @classmethod
    def _fallbacks_lead_somewhere(cls, entries: list[str], info: ValidationInfo) -> list[str]:
        fallbacks.read_table(entries, _alias_targets(info.data.get("aliases", [])))
        return entries

    @field_validator("rvs_token", mode="before")
    @classmethod
    def _digits_are_a_token(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @classmethod
    def load(cls, overrides: Layer | None = None) -> Self:
        """Read the settings from all their sources. `overrides`, such as flags, beat the rest."""
        names = [name for name in cls.model_fields if name != "limits"]
        home, layers = setting_sources.read_layers(names, strict=cls.refuses_unknown_names)
        given: Layer = {}
        for layer in reversed([overrides or {}, *layers]):
            if "rvs_host" in layer or "rvs_port" in layer:
                given.pop("rvs_url", None)  # the stronger layer decides, in whichever form
            given |= layer
        values: dict[str, Any] = {"limits": {}}
        for name, setting in given.items():
            group, _, limit = name.partition(".")
            if limit:
                values[group][limit] = setting.value
            else:
                values[name] = setting.value
        try:
            return cls.model_validate(values | {"home": home})
        except ValidationError as error:
            path, reason = first_fault(error)
            at_fault = given.get(path) or given.get(path.partition("[")[0].partition(".")[0])
            raise SetupError(f"Bad {at_fault.origin if at_fault else path}: {reason}.") from None

    @property
    def relay_urls(self) -> list[str]:
        if self.rvs_url:
            return self.rvs_url
        host = self.rvs_host or "127.0.0.1"
        tls = not is_loopback(host) if self.rvs_tls is None else self.rvs_tls
        return [f"{'wss' if tls else 'ws'}://{host_and_port(host, self.rvs_port or RELAY_PORT)}"]

    @property
    def token(self) -> str:
        """The token of the room that this peer joins. It may be part of the relay's URL."""
        in_url = parse_qs(urlsplit(self.relay_urls[0]).query.replace("+", "%2B")).get("token")
        tokens = in_url or self.rvs_token
        if not tokens:
            raise SetupError(
                "No room token is set. Set RVS_TOKEN to the relay's token, "
                "join a room with `tokenroom join`, or start one here with `tokenroom up`."
            )
        if len(tokens) > 1:
            raise SetupError("RVS_TOKEN lists several rooms, which only a relay takes. Give one.")
        return tokens[0]

    @property
    def model_aliases(self) -> Aliases:
        targets = _alias_targets(self.aliases)
        table = fallbacks.read_table(self.fallbacks, targets)
        return Aliases(targets, self.default_model, table, self.fallback_after)

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.rvs_ca_file:
            try:
                context.load_verify_locations(self.rvs_ca_file)
            except OSError as error:
                raise SetupError(
                    f"RVS_CA_FILE {self.rvs_ca_file} is not a readable PEM certificate: "
                    f"{plain_reason(error)}."
                ) from None
        return context
