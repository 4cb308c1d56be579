"""The `tokenroom` command. Each command imports only what it runs."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenroom.sources import Given
from tokenroom_cli import keys, model_options
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError, TokenroomError
from tokenroom_protocol.frames import Role, Type
from tokenroom_protocol.request import REST_OF_CONTEXT
from tokenroom_protocol.text import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def option(*names: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Models = Annotated[
    list[str] | None,
    option("--model", metavar="NAME=SOURCE", text="Serve a GGUF file or hf:org/repo[:quant]."),
]
Engines = Annotated[
    list[str] | None, option("--engine", metavar="URL", text="Attach to a running engine.")
]
Node = Annotated[str | None, option(text="This box's name. Default: the host name.")]
Ctx = Annotated[int | None, option(text="Context size in tokens. Default: the model's own.")]
Slots = Annotated[int | None, option(text="Requests that a card serves at once.")]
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
TargetNode = Annotated[str | None, option("--node", text="The box. Needed if there are several.")]
TargetGpu = Annotated[
    str | None, option("--gpu", text="The card, as `status` shows it, or a group such as 0,1.")
]
Policy = Annotated[
    str | None, option(text="How a card is chosen: least-in-flight (default) or earliest-finish.")
]
Timeout = Annotated[float | None, option(text="Seconds until a request times out. Default: 600.")]

_SERVICES = ("up", "relay", "bridge", "box", "gateway")
# Flags that are spelled as their setting, and mean the same in every command.
_PLAIN_FLAGS = (
    *("node", "ctx", "slots", "threads", "policy", "allow_keyless", "cpu_cards", "trust_room"),
    *("relay_host", "relay_port", "box_port", "tls_cert", "tls_key", "nats"),
)
_SETTING_OF = {name: name for name in _PLAIN_FLAGS} | {
    "model": "models",
    "engine": "engines",
    "timeout": "limits.deadline_s",
    "open_": "relay_open",
    "relay_name": "relay_names",
}


def _settings(context: typer.Context, listener: str = "") -> Settings:
    """`listener` is the role that the command's --host and --port belong to."""
    names = _SETTING_OF | {"host": f"{listener}_host", "port": f"{listener}_port"}
    flags = {
        names[flag]: Given(value, "--" + flag.strip("_").replace("_", "-"))
        for flag, value in context.params.items()
        if flag in names and value is not None and value is not False and value not in ((), [])
    }
    settings = Settings.load(flags)
    if context.info_name in _SERVICES:
        from tokenroom_cli import logs

        logs.configure(settings.log_level)
    return settings


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tokenroom {version('tokenroom')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Turns your GPU boxes into one cluster for language models. Start with `up`."""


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
    trust_room: TrustRoom = False,
    policy: Policy = None,
    timeout: Timeout = None,
) -> None:
    """Run a whole cluster here: relay, bridge, box and gateway."""
    from tokenroom_cli.roles import up

    up.up(_settings(context, "gateway"), with_box=not no_box)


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
) -> None:
    """Run the relay that everything else dials."""
    from tokenroom_cli.roles.relay import RelayRole
    from tokenroom_cli.runner import run_until_stopped

    run_until_stopped(RelayRole(_settings(context, "relay"), "--port").run())


@app.command()
def bridge(
    context: typer.Context,
    policy: Policy = None,
    timeout: Timeout = None,
) -> None:
    """Run the bridge, which sends each request to a card."""
    from tokenroom.link import WebSocketLink
    from tokenroom_bridge.core import Bridge
    from tokenroom_bridge.service import finish_jobs, serve_bridge
    from tokenroom_cli.runner import run_until_stopped

    settings = _settings(context)
    link, limits = WebSocketLink(settings, Role.BRIDGES), settings.limits
    core = Bridge(link.address, limits, settings.policy)
    run_until_stopped(
        serve_bridge(link, limits, core), lambda: finish_jobs(core, limits), limits.drain_s
    )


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
    trust_room: TrustRoom = False,
) -> None:
    """Run the box agent, which serves this machine's models to the room."""
    from tokenroom.link import WebSocketLink
    from tokenroom_cli.roles.box import BoxRole
    from tokenroom_cli.runner import run_until_stopped

    settings = _settings(context, "box")
    link = WebSocketLink(settings, Role.BOXES)
    role = BoxRole(settings)
    run_until_stopped(role.run(link), role.finish, settings.limits.drain_s)


@app.command()
def gateway(
    context: typer.Context,
    host: Host = None,
    port: GatewayPort = None,
    allow_keyless: Keyless = False,
) -> None:
    """Run the gateway, an OpenAI-compatible door to the room."""
    from tokenroom.link import WebSocketLink
    from tokenroom.room import RoomBackend
    from tokenroom_cli.roles.gateway import GatewayRole
    from tokenroom_cli.runner import run_until_stopped

    settings = _settings(context, "gateway")
    room = RoomBackend(WebSocketLink(settings, Role.CLIENTS), settings.limits)
    role = GatewayRole(settings)
    run_until_stopped(role.run(room), role.finish, settings.limits.drain_s)


@app.command()
def models(context: typer.Context) -> None:
    """List the loaded models."""
    from tokenroom_cli import asking

    asking.list_models(_settings(context))


@app.command()
def chat(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]")] = None,
    name: Annotated[
        str | None, option("--model", "-m", text="Needed if several are loaded.")
    ] = None,
    system: Annotated[str | None, option(text="A system prompt.")] = None,
    max_tokens: Annotated[int, option(text="Default: the rest of the context.")] = REST_OF_CONTEXT,
    temperature: Annotated[float | None, option(text="Default: 0.7.")] = None,
    stream: Annotated[bool, option(text="Print the answer as it comes. Default: yes.")] = True,
) -> None:
    """Ask a model. Without a prompt, read standard input or hold a conversation."""
    from tokenroom_cli import asking

    asking.chat(
        _settings(context),
        " ".join(words) if words else None,
        system,
        stream,
        {"model": name, "max_tokens": max_tokens, "temperature": temperature},
    )


def _give_order(node: str | None, kind: Type, **fields: object) -> None:
    from tokenroom_cli import operating
    from tokenroom_protocol.commands import Order

    operating.give_order(Settings.load(), node, kind, Order.from_payload(fields))


@app.command()
def load(
    model: Annotated[str, typer.Argument(help="The name that programs will ask for.")],
    source: Annotated[
        str,
        typer.Argument(
            help="hf:org/repo[:quant], a GGUF in the box's model folder, or an engine's own name."
        ),
    ],
    node: TargetNode = None,
    gpu: TargetGpu = None,
    ctx: Ctx = None,
    slots: Slots = None,
    draft: Annotated[
        str | None, option(metavar="SOURCE", text="A small model to draft with.")
    ] = None,
    allow_spill: Annotated[
        bool, option("--allow-spill", text="Load it even if it will not fit the card.")
    ] = False,
    embedding: Annotated[
        bool, option("--embedding", text="Serve embeddings, even if it looks like a chat model.")
    ] = False,
    pooling: Annotated[
        str | None, option(metavar="KIND", text="For embeddings: mean, cls or last.")
    ] = None,
    thinking: Annotated[
        str | None,
        option(metavar="EFFORT", text="For requests that do not say: off, on, or minimal to max."),
    ] = None,
    sampling: Annotated[
        list[str] | None,
        option(metavar="NAME=NUMBER,...", text="Defaults, such as temperature=0.7,top_k=20."),
    ] = None,
    thinking_sampling: Annotated[
        list[str] | None, option(metavar="NAME=NUMBER,...", text="What differs while it thinks.")
    ] = None,
    optional_tools: Annotated[
        bool, option("--optional-tools", text="If it cannot call tools, answer without them.")
    ] = False,
    opens_thinking: Annotated[
        bool, option("--opens-thinking", text="Its template opens <think> in the prompt.")
    ] = False,
) -> None:
    """Pin a model to a card of any box."""
    options = model_options.from_flags(
        embedding=embedding,
        pooling=pooling,
        thinking=thinking,
        sampling=",".join(sampling or ()),
        thinking_sampling=",".join(thinking_sampling or ()),
        optional_tools=optional_tools,
        opens_thinking=opens_thinking,
    )
    sources = {"source": _for_box(source), "draft": draft and _for_box(draft)}
    sizes = {"ctx": ctx, "slots": slots, "allowSpill": allow_spill}
    _give_order(
        node, Type.PROVISION_MODEL, model=model, gpu=gpu, options=options, **sources, **sizes
    )


@app.command()
def unload(
    model: Annotated[str | None, typer.Argument(help="Or give only --gpu.")] = None,
    node: TargetNode = None,
    gpu: TargetGpu = None,
) -> None:
    """Free a card, or stop a download. The model's files stay."""
    _give_order(node, Type.UNLOAD_MODEL, model=model, gpu=gpu)


@app.command()
def remove(
    model: Annotated[str, typer.Argument(help="The name that it was loaded under, or its source.")],
    node: TargetNode = None,
) -> None:
    """Delete the files of a model that is not pinned."""
    _give_order(node, Type.REMOVE_MODEL, model=_for_box(model))


@app.command()
def drain(
    node: Annotated[str, typer.Argument(help="The box.")],
    undo: Annotated[bool, option("--undo", text="Let it take requests again.")] = False,
) -> None:
    """Let a box finish its requests and take no more. Its models stay loaded."""
    _give_order(node, Type.UNLOAD_MODEL, drain=not undo)


def _for_box(source: str) -> str:
    """A box looks for a bare name in its model folder, but ./name means a file here."""
    return str(Path(source).absolute()) if source.startswith(("./", "../")) else source


@app.command()
def status(node: Annotated[str | None, option(text="Show only this box.")] = None) -> None:
    """Show every box and card, with notices."""
    from tokenroom_cli import operating

    operating.status(Settings.load(), node)


@app.command()
def invite(
    address: Annotated[
        list[str] | None, option(metavar="HOST", text="How the other machine reaches the relay.")
    ] = None,
    operator: Annotated[
        bool, option("--operator", text="Let that machine load and remove models too.")
    ] = False,
) -> None:
    """Print the line with which another machine joins this room."""
    from tokenroom_cli import invitation

    invitation.invite(Settings.load(), address or [], as_operator=operator)


@app.command()
def join() -> None:
    """Read an invitation from standard input, and set this machine up for its room."""
    from tokenroom_cli import invitation

    invitation.join(Settings.load())


app.add_typer(keys.app, name="keys")


@app.command()
def doctor() -> None:
    """Check the hardware, the engines and the room."""
    from tokenroom_cli import doctor

    raise typer.Exit(0 if doctor.examine(Settings.load()) else 1)


def run() -> None:
    try:
        app(prog_name="tokenroom")
    except TokenroomError as error:
        print(f"tokenroom: {printable(error.message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SetupError) else 1)
