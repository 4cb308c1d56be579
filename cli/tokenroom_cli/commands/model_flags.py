"""The flags that say how a model is started, which `load`, `fit` and `library add` share."""

from pathlib import Path
from typing import Annotated

import typer

from tokenroom_cli import model_options
from tokenroom_cli.commands import flags
from tokenroom_cli.commands.flags import option

SOURCE_HELP = "hf:org/repo[:quant], ollama:NAME, or a model file in one of the box's model folders."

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
ModelName = Annotated[str, typer.Argument(help="The name that programs will ask for.")]
AllowSpill = Annotated[bool, option("--allow-spill", text=flags.SPILL_HELP)]
Threads = Annotated[int | None, option(text="CPU threads for this engine.")]
Ngram = Annotated[
    str | None, option(metavar="on|off", text="Speculate from earlier text. Default: on.")
]
DraftTokens = Annotated[int | None, option(text="Tokens that --draft guesses at once.")]
Embedding = Annotated[
    bool, option("--embedding", text="Serve embeddings, even if it looks like a chat model.")
]
Pooling = Annotated[
    str | None,
    option(metavar="KIND", text="For embeddings: mean, cls or last. For a reranker: rank."),
]
Thinking = Annotated[
    str | None, option(metavar="EFFORT", text="Default thinking: off, on, or minimal to max.")
]
Sampling = Annotated[
    list[str] | None,
    option(metavar="NAME=NUMBER,...", text="Defaults, such as temperature=0.7,top_k=20."),
]
ThinkingSampling = Annotated[
    list[str] | None, option(metavar="NAME=NUMBER,...", text="Defaults while the model thinks.")
]
OptionalTools = Annotated[
    bool, option("--optional-tools", text="If it cannot call tools, answer without them.")
]
OpensThinking = Annotated[
    bool, option("--opens-thinking", text="The model's template opens <think> in the prompt.")
]


def order_fields(context: typer.Context) -> dict[str, object]:
    """Return the fields of an order, from whichever of these flags the command has."""
    given = context.params
    fields = {name: given.get(name) for name in ("gpu", "ctx", "slots")}
    fields |= {name: resolve_source(given.get(name)) for name in ("source", "draft")}
    return fields | {
        "allowSpill": given.get("allow_spill"),
        "options": model_options.from_flags(**given),
    }


def resolve_source(source: str | None) -> str | None:
    """Make ./name absolute, since it means a file here. A box looks up a bare name itself."""
    return str(Path(source).absolute()) if source and source.startswith(("./", "../")) else source
