"""The commands that run roles, until they are stopped."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenroom_cli.commands.flags import AllowSpill, Ctx, Slots, option
from tokenroom_cli.settings import Settings
from tokenroom_common.setting_sources import SettingValue
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link

app = typer.Typer()

Work = Coroutine[Any, Any, None]

Models = Annotated[
    list[str] | None,
    option("--model", metavar="NAME=SOURCE", text="Serve a GGUF file or hf:org/repo[:quant]."),
]
Engines = Annotated[
    list[str] | None, option("--engine", metavar="URL", text="Attach to a running engine.")
]
Node = Annotated[str | None, option(text="This box's name. Default: the host name.")]
Threads = Annotated[int | None, option(text="CPU threads for each engine.")]
Host = Annotated[str | None, option(text="The address to listen on. Default: 127.0.0.1.")]
GatewayPort = Annotated[int | None, option(text="The gateway's port. Default: 8099.")]
RelayPort = Annotated[int | None, option(text="The relay's port. Default: 8444.")]
BoxPort = Annotated[int | None, option(text="The box's own HTTP port. Default: 8081.")]
TlsCert = Annotated[Path | None, option(text="The relay's PEM certificate, for wss.")]
TlsKey = Annotated[Path | None, option(text="The certificate's key.")]
Keyless = Annotated[
    bool, option("--allow-keyless", text="Serve HTTP off loopback without WRAPPER_API_KEY.")
]
CpuCards = Annotated[int | None, option(text="Models to run on the CPU. Default: 1 without a GPU.")]
TrustRoom = Annotated[
    bool, option("--trust-room", text="Let every member of the room load and remove models.")
]
RelayNames = Annotated[
    list[str] | None,
    option(metavar="HOST", text="How others reach the relay, if not by its own IP."),
]
Policy = Annotated[
    str | None, option(text="How a card is chosen: least-in-flight (default) or earliest-finish.")
]
Timeout = Annotated[float | None, option(text="Seconds until a request times out. Default: 600.")]
LogFormat = Annotated[str | None, option(text="text (default), or json for one object a line.")]

# Flags that are spelled as their setting, and mean the same in every command.
_PLAIN_FLAGS = (
    *("node", "ctx", "slots", "threads", "policy", "allow_keyless", "cpu_cards", "trust_room"),
    *("relay_host", "relay_port", "box_port", "tls_cert", "tls_key", "nats", "log_format"),
    "allow_spill",
)
_SETTING_OF = {name: name for name in _PLAIN_FLAGS} | {
    "model": "models",
    "engine": "engines",
    "timeout": "limits.deadline_s",
    "open_": "relay_open",
    "relay_name": "relay_names",
}


def _start(context: typer.Context, listener: str = "") -> Settings:
    """Reads the settings and sets up the log. --host and --port belong to `listener`."""
    from tokenroom_cli.output import log_setup

    names = _SETTING_OF | {"host": f"{listener}_host", "port": f"{listener}_port"}
    flags = {
        names[flag]: SettingValue(value, "--" + flag.strip("_").replace("_", "-"))
        for flag, value in context.params.items()
        if flag in names and value is not None and value is not False and value not in ((), [])
    }
    settings = Settings.load(flags)
    log_setup.configure(settings.log_level, settings.log_format)
    return settings


def _link(settings: Settings, role: Role) -> Link:
    from tokenroom_common.link import WebSocketLink

    return WebSocketLink(settings, role)


def _serve(settings: Settings, work: Work, finish: Callable[[], Work] | None = None) -> None:
    from tokenroom_cli.roles.event_loop import run_until_stopped

    run_until_stopped(work, finish, settings.limits.drain_s)


@app.command()
def up(
    context: typer.Context,
    model: Models = None,
    engine: Engines = None,
    no_box: Annotated[bool, option("--no-box", text="Run only relay, bridge and gateway.")] = False,
    host: Host = None,
    port: GatewayPort = None,
    relay_host: Host = None,
    relay_port: RelayPort = None,
    box_port: BoxPort = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    relay_name: RelayNames = None,
    allow_keyless: Keyless = False,
    node: Node = None,
    ctx: Ctx = None,
    slots: Slots = None,
    threads: Threads = None,
    cpu_cards: CpuCards = None,
    allow_spill: AllowSpill = False,
    trust_room: TrustRoom = False,
    policy: Policy = None,
    timeout: Timeout = None,
    log_format: LogFormat = None,
) -> None:
    """Run a whole cluster here: relay, bridge, box and gateway."""
    from tokenroom_cli.roles import up

    up.up(_start(context, "gateway"), with_box=not no_box)


@app.command()
def relay(
    context: typer.Context,
    host: Host = None,
    port: RelayPort = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    relay_name: RelayNames = None,
    nats: Annotated[
        list[str] | None, option(metavar="URL", text="Join other relays through NATS.")
    ] = None,
    open_: Annotated[bool, option("--open", text="Admit any token, each as a room.")] = False,
    log_format: LogFormat = None,
) -> None:
    """Run the relay that everything else dials."""
    from tokenroom_cli.roles.relay import RelayRole

    settings = _start(context, "relay")
    _serve(settings, RelayRole(settings, "--port").run())


@app.command()
def bridge(
    context: typer.Context,
    policy: Policy = None,
    timeout: Timeout = None,
    log_format: LogFormat = None,
) -> None:
    """Run the bridge, which sends each request to a card."""
    from tokenroom_bridge.service import BridgeService

    settings = _start(context)
    service = BridgeService(_link(settings, Role.BRIDGES), settings.limits, settings.policy)
    _serve(settings, service.run(), service.finish)


@app.command()
def box(
    context: typer.Context,
    node: Node = None,
    model: Models = None,
    engine: Engines = None,
    host: Host = None,
    port: BoxPort = None,
    allow_keyless: Keyless = False,
    ctx: Ctx = None,
    slots: Slots = None,
    threads: Threads = None,
    cpu_cards: CpuCards = None,
    allow_spill: AllowSpill = False,
    trust_room: TrustRoom = False,
    log_format: LogFormat = None,
) -> None:
    """Run the box agent, which serves this machine's models to the room."""
    from tokenroom_cli.roles.box import BoxRole

    settings = _start(context, "box")
    link = _link(settings, Role.BOXES)
    role = BoxRole(settings)
    _serve(settings, role.run(link), role.finish)


@app.command()
def gateway(
    context: typer.Context,
    host: Host = None,
    port: GatewayPort = None,
    allow_keyless: Keyless = False,
    log_format: LogFormat = None,
) -> None:
    """Run the gateway, an OpenAI-compatible door to the room."""
    from tokenroom._room_backend import RoomBackend
    from tokenroom_cli.roles.gateway import GatewayRole

    settings = _start(context, "gateway")
    room = RoomBackend(_link(settings, Role.CLIENTS), settings.limits)
    role = GatewayRole(settings)
    _serve(settings, role.run(room), role.finish)
