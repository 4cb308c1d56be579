"""The operator's commands, which show and change the models on the boxes."""

from typing import Annotated

import typer

from tokenroom_cli.commands import flags
from tokenroom_cli.commands import model_flags as m
from tokenroom_cli.commands.flags import AsJson, TargetNode, option
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import ForbiddenError

app = typer.Typer()


@app.command()
def load(
    context: typer.Context,
    model: m.ModelName,
    source: Annotated[
        str | None,
        typer.Argument(help=f"{m.SOURCE_HELP} Or an engine's name for it. Default: the library's."),
    ] = None,
    node: TargetNode = None,
    gpu: m.Gpu = None,
    beside: Annotated[
        bool, option("--beside", text="Share the card with its pins, instead of replacing them.")
    ] = False,
    ctx: m.Ctx = None,
    slots: m.Slots = None,
    draft: m.Draft = None,
    allow_spill: m.AllowSpill = False,
    threads: m.Threads = None,
    batch_size: m.BatchSize = None,
    ubatch_size: m.UbatchSize = None,
    ngram: m.Ngram = None,
    draft_tokens: m.DraftTokens = None,
    flash_attention: m.FlashAttention = None,
    cache_type: m.CacheType = None,
    experts_in_ram: m.ExpertsInRam = None,
    embedding: m.Embedding = False,
    pooling: m.Pooling = None,
    thinking: m.Thinking = None,
    sampling: m.Sampling = None,
    thinking_sampling: m.ThinkingSampling = None,
    optional_tools: m.OptionalTools = False,
    opens_thinking: m.OpensThinking = False,
) -> None:
    """Pin a model to a card of any box."""
    fields = m.order_fields(context)
    _give_order(node, CommandType.LOAD, model=model, beside=beside or None, **fields)


@app.command()
def fit(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help=m.SOURCE_HELP)],
    node: Annotated[str | None, option(text="Ask only this box.")] = None,
    gpu: m.Gpu = None,
    ctx: m.Ctx = None,
    slots: m.Slots = None,
    draft: m.Draft = None,
    batch_size: m.BatchSize = None,
    ubatch_size: m.UbatchSize = None,
    flash_attention: m.FlashAttention = None,
    cache_type: m.CacheType = None,
    experts_in_ram: m.ExpertsInRam = None,
    as_json: AsJson = False,
) -> None:
    """Show for each card whether a model fits, and with what context, before you download it."""
    from tokenroom_cli.actions import fit

    order = Order.from_payload({"fit": True, **m.order_fields(context)})
    fit.show(Settings.load(), node, order, as_json=as_json)


@app.command()
def unload(
    model: Annotated[str | None, typer.Argument(help="The model. Or give only --gpu.")] = None,
    node: TargetNode = None,
    gpu: m.Gpu = None,
) -> None:
    """Free a card, or stop a download. The model's files stay."""
    _give_order(node, CommandType.UNLOAD, model=model, gpu=gpu)


@app.command()
def remove(
    model: Annotated[str | None, typer.Argument(help="The model's name, or its source.")] = None,
    node: TargetNode = None,
    source: Annotated[str | None, option(text="A source, even if a model has that name.")] = None,
) -> None:
    """Delete a download that is not pinned. Your own files are never deleted."""
    if bool(model) == bool(source):
        raise typer.BadParameter("Give either a model or --source.")
    # An older box might take a source in `model` for a name, and delete other files.
    field = "model" if model else "source"
    try:
        _give_order(node, CommandType.REMOVE, **{field: m.resolve_source(model or source)})
    except ForbiddenError as error:
        if source and error.message.startswith("'' is outside"):  # how an older box refuses
            raise ForbiddenError(
                "That box runs an older tokenroom, which does not know --source. Upgrade it."
            ) from None
        raise


@app.command()
def drain(
    node: Annotated[str, typer.Argument(help="The box.")],
    undo: Annotated[bool, option("--undo", text="Let it take requests again.")] = False,
) -> None:
    """Let a box finish its requests and take no more. Its models stay loaded."""
    _give_order(node, CommandType.UNLOAD, drain=not undo)


_ThisBox = Annotated[str | None, typer.Argument(help="The box. Default: this machine's.")]


@app.command()
def pause(node: _ThisBox = None) -> None:
    """Give a box's cards back to its owner: move its answers elsewhere, and free its memory."""
    from tokenroom_cli.actions import pause

    pause.set_paused(Settings.load(), node, paused=True)


@app.command()
def resume(node: _ThisBox = None) -> None:
    """End a pause, and load the box's pins again."""
    from tokenroom_cli.actions import pause

    pause.set_paused(Settings.load(), node, paused=False)


@app.command()
def wake(node: Annotated[str, typer.Argument(help="The box.")]) -> None:
    """Wake a sleeping box. A request for one of its models does that too."""
    from tokenroom_cli.actions import wake

    wake.wake_box(Settings.load(), node)


@app.command()
def status(
    node: Annotated[str | None, option(text="Show only this box.")] = None,
    watch: Annotated[bool, option("--watch", text="Keep it up to date until Ctrl-C.")] = False,
    found: Annotated[
        bool, option("--found", text="List the models of Ollama and others that boxes can use.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show every box and card, the bridge and its queue, and recent notices."""
    from tokenroom_cli.actions import status

    if watch and found:
        raise typer.BadParameter("Give either --watch or --found.")
    if watch:
        status.watch(Settings.load(), node, as_json=as_json)
    else:
        status.show(Settings.load(), node, as_json=as_json, found=found)


@app.command()
def logs(
    node: Annotated[str | None, typer.Argument(help=flags.NODE_HELP)] = None, gpu: m.Gpu = None
) -> None:
    """Show the latest log lines of a box's engines. They contain no text of any request."""
    from tokenroom_cli.actions import orders

    orders.print_logs(Settings.load(), node, gpu)


def _give_order(node: str | None, kind: CommandType, **fields: object) -> None:
    from tokenroom_cli.actions import orders

    orders.give_order(Settings.load(), node, kind, Order.from_payload(fields))
