"""The commands that show and change what the boxes hold."""

from pathlib import Path
from typing import Annotated

import typer

from tokenroom_cli import model_options
from tokenroom_cli.commands.flags import AllowSpill, AsJson, Ctx, Slots, TargetNode, option
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandType

app = typer.Typer()

TargetGpu = Annotated[
    str | None, option("--gpu", text="The card, as `status` shows it, or a group such as 0,1.")
]
Draft = Annotated[str | None, option(metavar="SOURCE", text="A small model to draft with.")]
BatchSize = Annotated[int | None, option(text="Prompt tokens that it takes on at once.")]
UbatchSize = Annotated[int | None, option(text="Prompt tokens that it computes at once.")]
FlashAttention = Annotated[str | None, option(metavar="on|off", text="Default: the engine's.")]
CacheType = Annotated[
    str | None, option(metavar="TYPE", text="Of the KV cache. q8_0 takes half of f16's memory.")
]
ExpertsInRam = Annotated[
    str | None,
    option(metavar="all|LAYERS", text="Keep a mixture-of-experts model's experts off the card."),
]


def _give_order(node: str | None, kind: CommandType, **fields: object) -> None:
    from tokenroom_cli.actions import orders
    from tokenroom_protocol.commands import Order

    orders.give_order(Settings.load(), node, kind, Order.from_payload(fields))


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
    draft: Draft = None,
    allow_spill: AllowSpill = False,
    threads: Annotated[int | None, option(text="CPU threads for this engine.")] = None,
    batch_size: BatchSize = None,
    ubatch_size: UbatchSize = None,
    ngram: Annotated[
        str | None,
        option(metavar="on|off", text="Draft from the conversation's text. Default: on."),
    ] = None,
    draft_tokens: Annotated[
        int | None, option(text="The most that --draft proposes at once.")
    ] = None,
    flash_attention: FlashAttention = None,
    cache_type: CacheType = None,
    experts_in_ram: ExpertsInRam = None,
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
        threads=threads,
        batch_size=batch_size,
        ubatch_size=ubatch_size,
        ngram=ngram,
        draft_tokens=draft_tokens,
        flash_attention=flash_attention,
        cache_type=cache_type,
        experts_in_ram=experts_in_ram,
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
    _give_order(node, CommandType.LOAD, model=model, gpu=gpu, options=options, **sources, **sizes)


@app.command()
def fit(
    source: Annotated[
        str, typer.Argument(help="hf:org/repo[:quant], or a GGUF in the box's model folder.")
    ],
    node: Annotated[str | None, option(text="Ask only this box.")] = None,
    gpu: TargetGpu = None,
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
    """Show for each card whether a model fits, and with what context, before its download."""
    from tokenroom_cli.actions import fit
    from tokenroom_protocol.commands import Order

    options = model_options.from_flags(
        batch_size=batch_size,
        ubatch_size=ubatch_size,
        flash_attention=flash_attention,
        cache_type=cache_type,
        experts_in_ram=experts_in_ram,
    )
    sources = {"source": _for_box(source), "draft": draft and _for_box(draft)}
    fields = {"fit": True, "gpu": gpu, "ctx": ctx, "slots": slots, "options": options}
    fit.show(Settings.load(), node, Order.from_payload(fields | sources), as_json=as_json)


@app.command()
def logs(
    node: Annotated[
        str | None, typer.Argument(help="The box. Needed if there are several.")
    ] = None,
    gpu: TargetGpu = None,
) -> None:
    """Show the latest log lines of a box's engines. They hold no text of any request."""
    from tokenroom_cli.actions import builds

    builds.logs(Settings.load(), node, gpu)


@app.command()
def unload(
    model: Annotated[str | None, typer.Argument(help="Or give only --gpu.")] = None,
    node: TargetNode = None,
    gpu: TargetGpu = None,
) -> None:
    """Free a card, or stop a download. The model's files stay."""
    _give_order(node, CommandType.UNLOAD, model=model, gpu=gpu)


@app.command()
def remove(
    model: Annotated[
        str | None, typer.Argument(help="The name that it was loaded under, or its source.")
    ] = None,
    node: TargetNode = None,
    source: Annotated[
        str | None, option("--source", text="Instead: a source, even if a model has that name.")
    ] = None,
) -> None:
    """Delete a download that is not pinned. Your own files are never deleted."""
    from tokenroom_protocol.errors import ForbiddenError

    if model and not source:
        _give_order(node, CommandType.REMOVE, model=_for_box(model))
        return
    if model or not source:
        raise typer.BadParameter("Give either a model or --source.")
    try:
        # No `model`: an older box would read it as a name, and might delete other files.
        _give_order(node, CommandType.REMOVE, source=_for_box(source))
    except ForbiddenError as error:
        if not error.message.startswith("'' is outside"):  # how such a box refuses this order
            raise
        raise ForbiddenError(
            "That box runs an older tokenroom, which does not know --source. Upgrade it."
        ) from None


@app.command()
def drain(
    node: Annotated[str, typer.Argument(help="The box.")],
    undo: Annotated[bool, option("--undo", text="Let it take requests again.")] = False,
) -> None:
    """Let a box finish its requests and take no more. Its models stay loaded."""
    _give_order(node, CommandType.UNLOAD, drain=not undo)


def _for_box(source: str) -> str:
    """A box looks for a bare name in its model folder, but ./name means a file here."""
    return str(Path(source).absolute()) if source.startswith(("./", "../")) else source


@app.command()
def status(
    node: Annotated[str | None, option(text="Show only this box.")] = None,
    watch: Annotated[bool, option("--watch", text="Keep it up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show every box and card, the bridge and its queue, with notices."""
    from tokenroom_cli.actions import status

    (status.watch if watch else status.show)(Settings.load(), node, as_json=as_json)
