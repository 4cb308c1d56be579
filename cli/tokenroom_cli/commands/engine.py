"""`tokenroom engine`: the commands that show and change a box's build of llama-server."""

import re
from typing import Annotated

import typer

from tokenroom_cli.commands.flags import AsJson, TargetNode
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import TAG_PATTERN, EngineOrder
from tokenroom_protocol.errors import SetupError

app = typer.Typer()

Tag = Annotated[str | None, typer.Argument(help="A release of llama.cpp. Default: the newest.")]


@app.callback(invoke_without_command=True)
def engine(context: typer.Context, node: TargetNode = None, as_json: AsJson = False) -> None:
    """Show or change the llama-server of each box."""
    context.obj = node  # --node may also come before `update` or `rollback`
    if context.invoked_subcommand is None:
        from tokenroom_cli.actions import builds

        builds.show(Settings.load(), node, as_json=as_json)


@app.command()
def update(context: typer.Context, tag: Tag = None, node: TargetNode = None) -> None:
    """Move a box to another release. It rolls back if its models do not answer on that."""
    from tokenroom_cli.actions import builds

    if tag is not None and not re.fullmatch(TAG_PATTERN, tag):
        raise SetupError("The release should be one of llama.cpp's build tags, such as b11669.")
    builds.change(Settings.load(), node or context.obj, EngineOrder(action="update", tag=tag))


@app.command()
def rollback(context: typer.Context, node: TargetNode = None) -> None:
    """Move a box back to the build that it had before its last update."""
    from tokenroom_cli.actions import builds

    builds.change(Settings.load(), node or context.obj, EngineOrder(action="rollback"))
