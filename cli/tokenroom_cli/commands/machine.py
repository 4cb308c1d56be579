"""The commands that set a machine up, and check it."""

from typing import Annotated

import typer

from tokenroom_cli.commands.flags import AsJson, option
from tokenroom_cli.settings import Settings

app = typer.Typer()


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
    from tokenroom_cli.actions import invitation

    invitation.invite(Settings.load(), address or [], as_operator=operator)


@app.command()
def join() -> None:
    """Read an invitation from standard input, and set this machine up for its room."""
    from tokenroom_cli.actions import invitation

    invitation.join(Settings.load())


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the hardware, the engines and the room."""
    from tokenroom_cli.actions import doctor

    raise typer.Exit(0 if doctor.examine(Settings.load(), as_json=as_json) else 1)
