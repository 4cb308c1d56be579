"""The commands that show and change the library: the models that load when they are asked for."""

from typing import Annotated

import typer

from tokenroom_cli.commands import model_flags as m
from tokenroom_cli.commands.flags import AsJson, option
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import Order

app = typer.Typer(
    no_args_is_help=True, help="Manage the models that load when a program asks for them."
)

_MOST_COPIES, _LONGEST_IDLE_S = 1024, 2**31


@app.command()
def add(
    context: typer.Context,
    model: m.ModelName,
    source: Annotated[
        str | None,
        typer.Argument(help=f"{m.SOURCE_HELP} Without it, only --copies and --idle change."),
    ] = None,
    copies: Annotated[
        int | None,
        typer.Option(min=0, max=_MOST_COPIES, help="Keep this many loaded. Default: 0, on demand."),
    ] = None,
    idle: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=_LONGEST_IDLE_S,
            metavar="SECONDS",
            help="Unload it after this long without a request. Default: when its card is needed.",
        ),
    ] = None,
    node: Annotated[str | None, option(text="The box whose file is meant, if they differ.")] = None,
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
    """Add a model to the library, or replace the one of that name."""
    from tokenroom_cli.actions import library

    order = Order.from_payload(m.order_fields(context))
    if source:
        library.add(Settings.load(), model, order, node=node, copies=copies or 0, idle_s=idle)
    elif order == Order() and node is None and (copies, idle) != (None, None):
        library.change(Settings.load(), model, copies=copies, idle_s=idle)
    else:
        raise typer.BadParameter("Give the model's SOURCE, such as hf:org/repo:Q4_K_M.")


@app.command("list")
def list_models(as_json: AsJson = False) -> None:
    """Show the library's models, where each is loaded, and why."""
    from tokenroom_cli.actions import library

    library.show(Settings.load(), as_json=as_json)


@app.command()
def drop(model: Annotated[str, typer.Argument(help="The model's name.")]) -> None:
    """Take a model out of the library. Its answers finish, and its files and pins stay."""
    from tokenroom_cli.actions import library

    library.drop(Settings.load(), model)
