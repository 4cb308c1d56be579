"""The commands that start roles: `up`, `relay`, `bridge`, `box`, `gateway` and `forward`."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tokenroom_cli.commands.flags import CTX_HELP, SLOTS_HELP, SPILL_HELP, option
from tokenroom_cli.settings import BOX_PORT, GATEWAY_PORT, Settings
from tokenroom_common.setting_sources import SettingValue
from tokenroom_common.settings import RELAY_PORT
from tokenroom_protocol.frames import Role

app = typer.Typer()


class _Flag(NamedTuple):
    """A flag that overrides a setting."""

    name: str
    setting: str
    type: Any
    help: str
    metavar: str | None = None

    def as_parameter(self, key: str) -> Parameter:
        kind: Any = self.type  # mypy takes only a plain name as a type
        declared = Annotated[kind, option(self.name, text=self.help, metavar=self.metavar)]
        return Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=declared)


def _address(role: str, port: int, prefix: str = "--") -> tuple[_Flag, _Flag]:
    return (
        _Flag(f"{prefix}host", f"{role}_host", str, f"The {role}'s address. Default: 127.0.0.1."),
        _Flag(f"{prefix}port", f"{role}_port", int, f"The {role}'s port. Default: {port}."),
    )


_RELAY = (
    _Flag("--tls-cert", "tls_cert", Path, "The relay's PEM certificate, for wss."),
    _Flag("--tls-key", "tls_key", Path, "The certificate's key."),
    _Flag("--relay-name", "relay_names", list[str], "The relay's public name or IP.", "HOST"),
)
_BRIDGE = (
    _Flag("--policy", "policy", str, "Card choice: least-in-flight (default) or earliest-finish."),
    _Flag("--timeout", "limits.deadline_s", float, "A request's timeout in seconds. Default: 600."),
)
_BOX = (
    _Flag("--model", "models", list[str], "Serve a file or hf:org/repo[:quant].", "NAME=SOURCE"),
    _Flag("--engine", "engines", list[str], "Attach to a running engine.", "URL"),
    _Flag("--node", "node", str, "This box's name. Default: the host name."),
    _Flag("--ctx", "ctx", int, CTX_HELP),
    _Flag("--slots", "slots", int, SLOTS_HELP),
    _Flag("--threads", "threads", int, "CPU threads for each engine."),
    _Flag("--cpu-cards", "cpu_cards", int, "Models to run on the CPU. Default: 1 without a GPU."),
    _Flag("--allow-spill", "allow_spill", bool, SPILL_HELP),
    _Flag("--yield-gpu", "yield_gpu", bool, "Free a GPU while another program really uses it."),
    _Flag("--trust-room", "trust_room", bool, "Let every room member load and remove models."),
)
_SLEEP = _Flag("--sleep-after", "sleep_after", float, "Suspend the machine once idle.", "SECONDS")
_KEYLESS = _Flag("--allow-keyless", "allow_keyless", bool, "Serve other machines without a key.")
_AGENT = _Flag("--agent", "agent", str, "Send every chat without tools through this agent.", "NAME")
_LOG_FORMAT = _Flag("--log-format", "log_format", str, "text (default), or json for programs.")


def _role_command(*flags: _Flag) -> Callable[[Callable[..., None]], None]:
    """Register a command that applies `flags` to the settings and sets up the log.

    The function gets the settings first. Any further parameter is an ordinary typer option.
    """
    by_key = {flag.setting.replace(".", "_"): flag for flag in (*flags, _LOG_FORMAT)}

    def register(start: Callable[..., None]) -> None:
        @functools.wraps(start)
        def command(**values: Any) -> None:
            from tokenroom_cli.output import log_setup

            overrides = {}
            for key, flag in by_key.items():
                if (value := values.pop(key)) is not None:
                    overrides[flag.setting] = SettingValue(value, flag.name)
            settings = Settings.load(overrides)
            log_setup.configure(settings.log_level, settings.log_format)
            start(settings, **values)

        _, *own = signature(start).parameters.values()
        added = [flag.as_parameter(key) for key, flag in by_key.items()]
        command.__signature__ = Signature(own + added)  # type: ignore[attr-defined]
        app.command()(command)

    return register


@_role_command(
    *_BOX,
    _Flag("--box-port", "box_port", int, f"The box's port. Default: {BOX_PORT}."),
    *_address("gateway", GATEWAY_PORT),
    _KEYLESS,
    _AGENT,
    *_address("relay", RELAY_PORT, prefix="--relay-"),
    *_RELAY,
    *_BRIDGE,
)
def up(
    settings: Settings,
    no_box: Annotated[bool, option("--no-box", text="Run only relay, bridge and gateway.")] = False,
) -> None:
    """Run a whole cluster on this machine: relay, bridge, box and gateway."""
    from tokenroom_cli.roles.up import run_cluster

    run_cluster(settings, with_box=not no_box)


@_role_command(
    *_address("relay", RELAY_PORT),
    *_RELAY,
    _Flag("--nats", "nats", list[str], "Join other relays through NATS.", "URL"),
    _Flag("--open", "relay_open", bool, "Admit any token. Each token is a room of its own."),
)
def relay(settings: Settings) -> None:
    """Run the relay, which passes messages between all other roles."""
    from tokenroom_cli.roles.event_loop import run_until_stopped
    from tokenroom_cli.roles.relay import RelayRole

    run_until_stopped(RelayRole(settings, "--port").run())


@_role_command(*_BRIDGE)
def bridge(settings: Settings) -> None:
    """Run the bridge, which sends each request to a card."""
    from tokenroom_bridge.service import BridgeService
    from tokenroom_cli.roles.event_loop import run_until_stopped
    from tokenroom_common.link import WebSocketLink

    link = WebSocketLink(settings, Role.BRIDGES)
    service = BridgeService(link, settings.limits, settings.home, settings.policy)
    run_until_stopped(service.run(), service.finish, settings.limits.drain_s)


@_role_command(*_BOX, _SLEEP, *_address("box", BOX_PORT), _KEYLESS)
def box(settings: Settings) -> None:
    """Run the box agent, which serves this machine's models to the room."""
    from tokenroom_cli.roles.box import BoxRole
    from tokenroom_cli.roles.event_loop import run_until_stopped
    from tokenroom_common.link import WebSocketLink

    link = WebSocketLink(settings, Role.BOXES)
    role = BoxRole(settings)
    run_until_stopped(role.run(link), role.service.finish, settings.limits.drain_s)


@_role_command(*_address("gateway", GATEWAY_PORT), _KEYLESS, _AGENT)
def gateway(settings: Settings) -> None:
    """Run the gateway, which serves the room's models to OpenAI, Anthropic and Ollama clients."""
    from tokenroom._room_backend import RoomBackend
    from tokenroom_cli.roles.event_loop import run_until_stopped
    from tokenroom_cli.roles.gateway import GatewayRole
    from tokenroom_common.link import WebSocketLink

    room = RoomBackend(WebSocketLink(settings, Role.CLIENTS), settings.limits)
    role = GatewayRole(settings)
    run_until_stopped(role.run(room), role.finish, settings.limits.drain_s)


@_role_command(
    _Flag("--host", "forward_host", str, "The forwarder's address. Default: 0.0.0.0."),
    _Flag("--port", "forward_port", int, f"The forwarder's port. Default: {RELAY_PORT}."),
    _Flag("--relay-name", "relay_names", list[str], "This server's public name or IP.", "HOST"),
)
def forward(settings: Settings) -> None:
    """Run the forwarder, which passes encrypted bytes from members to a hub at home."""
    from tokenroom_cli.roles import forwarder
    from tokenroom_cli.roles.event_loop import run_until_stopped

    run_until_stopped(forwarder.forward(settings))
