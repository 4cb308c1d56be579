"""The flags that several groups of commands share."""

from typing import Annotated, Any

import typer


def option(*names: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Ctx = Annotated[int | None, option(text="Context size in tokens. Default: the model's own.")]
Slots = Annotated[int | None, option(text="Requests that a card serves at once.")]
AsJson = Annotated[bool, option("--json", text="Print JSON, for programs.")]
AllowSpill = Annotated[
    bool, option("--allow-spill", text="Run what does not fit the card on the CPU, far slower.")
]
TargetNode = Annotated[str | None, option("--node", text="The box. Needed if there are several.")]
