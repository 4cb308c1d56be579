"""The operator's commands, which show and change the models on the boxes."""

from pathlib import Path
from typing import Annotated

import typer

from tokenroom_cli import model_options
from tokenroom_cli.commands import flags
from tokenroom_cli.commands.flags import AsJson, TargetNode, option
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import ForbiddenError

app = typer.Typer()

_SOURCE_HELP = "hf:org/repo[:quant], or a file in the box's model folder."

Gpu = Annotated[str | None, option(text="The card, as `status` shows it, or a group such as 0,1.")]
Ctx = Annotated[int | None, option(text=flags.CTX_HELP)]
Slots = Annotated[int | None, option(text=flags.SLOTS_HELP)]
Draft = Annotated[str | None, option(metavar="SOURCE", text="A draft model, for speculation.")]
BatchSize = Annotated[int | None, option(text="Prompt tokens that the engine accepts at once.")]
UbatchSize = Annotated[int | None, option(text="Prompt tokens that the engine computes at once.")]
FlashAttention = Annotated[str | None, option(metavar="on|off", text="Default: the engine's.")]
CacheType = Annotated[
    str | None, option(metavar="TYPE", text="The KV cache's type. q8_0 needs half of f16's memory.")
]
ExpertsInRam = Annotated[
    str | None, option(metavar="all|LAYERS", text="Keep an MoE model's experts in RAM.")
]


@app.command()
def load(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The name that programs will ask for.")],
    source: Annotated[str, typer.Argument(help=f"{_SOURCE_HELP} Or an engine's name for it.")],
    node: TargetNode = None,
    gpu: Gpu = None,
    ctx: Ctx = None,
    slots: Slots = None,
    draft: Draft = None,
    allow_spill: Annotated[bool, option("--allow-spill", text=flags.SPILL_HELP)] = False,
    threads: Annotated[int | None, option(text="CPU threads for this engine.")] = None,
    batch_size: BatchSize = None,
    ubatch_size: UbatchSize = None,
    ngram: Annotated[
        str | None, option(metavar="on|off", text="Speculate from earlier text. Default: on.")
    ] = None,
    draft_tokens: Annotated[int | None, option(text="Tokens that --draft guesses at once.")] = None,
    flash_attention: FlashAttention = None,
    cache_type: CacheType = None,
    experts_in_ram: ExpertsInRam = None,
    embedding: Annotated[
        bool, option("--embedding", text="Serve embeddings, even if it looks like a chat model.")
    ] = False,
    pooling: Annotated[
        str | None,
        option(metavar="KIND", text="For embeddings: mean, cls or last. For a reranker: rank."),
    ] = None,
    thinking: Annotated[
        str | None, option(metavar="EFFORT", text="Default thinking: off, on, or minimal to max.")
    ] = None,
    sampling: Annotated[
        list[str] | None,
        option(metavar="NAME=NUMBER,...", text="Defaults, such as temperature=0.7,top_k=20."),
    ] = None,
    thinking_sampling: Annotated[
        list[str] | None, option(metavar="NAME=NUMBER,...", text="Defaults while the model thinks.")
    ] = None,
    optional_tools: Annotated[
        bool, option("--optional-tools", text="If it cannot call tools, answer without them.")
    ] = False,
    opens_thinking: Annotated[
        bool, option("--opens-thinking", text="The model's template opens <think> in the prompt.")
    ] = False,
) -> None:
    """Pin a model to a card of any box."""
    _give_order(node, CommandType.LOAD, model=model, allowSpill=allow_spill, **_pin_fields(context))


@app.command()
def fit(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    node: Annotated[str | None, option(text="Ask only this box.")] = None,
    gpu: Gpu = None,
    ctx: Ctx = None,
    slots: Slots = None,
    draft: Draft = None,
    batch_size: BatchSize = None,
    ubatch_size: UbatchSize = None,
    flash_attention: FlashAttention = None,
    cache_type: CacheType = None,
    experts_in_ram: ExpertsInRam = None,
    as_json: AsJson = False,
) -> None:
    """Show for each card whether a model fits, and with what context, before you download it."""
    from tokenroom_cli.actions import fit

    order = Order.from_payload({"fit": True, **_pin_fields(context)})
    fit.show(Settings.load(), node, order, as_json=as_json)


@app.command()
def unload(
    model: Annotated[str | None, typer.Argument(help="The model. Or give only --gpu.")] = None,
    node: TargetNode = None,
    gpu: Gpu = None,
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
        _give_order(node, CommandType.REMOVE, **{field: _resolve(model or source)})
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


@app.command()
def status(
    node: Annotated[str | None, option(text="Show only this box.")] = None,
    watch: Annotated[bool, option("--watch", text="Keep it up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show every box and card, the bridge and its queue, and recent notices."""
    from tokenroom_cli.actions import status

    (status.watch if watch else status.show)(Settings.load(), node, as_json=as_json)


@app.command()
def logs(
    node: Annotated[str | None, typer.Argument(help=flags.NODE_HELP)] = None, gpu: Gpu = None
) -> None:
    """Show the latest log lines of a box's engines. They contain no text of any request."""
    from tokenroom_cli.actions import orders

    orders.print_logs(Settings.load(), node, gpu)


def _give_order(node: str | None, kind: CommandType, **fields: object) -> None:
    from tokenroom_cli.actions import orders

    orders.give_order(Settings.load(), node, kind, Order.from_payload(fields))


def _pin_fields(context: typer.Context) -> dict[str, object]:
    """Return the fields of an order that `load` and `fit` both take from their flags."""
    given = context.params
    fields = {name: given[name] for name in ("gpu", "ctx", "slots")}
    fields |= {name: _resolve(given[name]) for name in ("source", "draft")}
    return fields | {"options": model_options.from_flags(**given)}


def _resolve(source: str | None) -> str | None:
    """Make ./name absolute, since it means a file here. A box looks up a bare name itself."""
    return str(Path(source).absolute()) if source and source.startswith(("./", "../")) else source
