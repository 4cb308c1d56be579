"""The flags that several groups of commands share."""

from typing import Annotated, Any

import typer


def option(*names: str, text: str, metavar: str | None = None) -> Any:
    """Declare a flag. Its help text names the default, which often comes from the settings."""
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


CTX_HELP = "Context size in tokens. Default: the model's own."
SLOTS_HELP = "How many requests a card serves at once."
SPILL_HELP = "Run what does not fit the card on the CPU, which is far slower."
NODE_HELP = "The box. Needed if there are several."

AsJson = Annotated[bool, option("--json", text="Print JSON, for programs.")]
TargetNode = Annotated[str | None, option("--node", text=NODE_HELP)]
