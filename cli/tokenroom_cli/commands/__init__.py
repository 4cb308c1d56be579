"""Declares every command with its flags and help text.

A command imports its module of `actions` or `roles` only when it runs, to keep start-up fast.
"""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tokenroom_cli.commands import (
    client,
    engine,
    keys,
    library,
    machine,
    members,
    operator,
    service,
    start,
)
from tokenroom_cli.output.terminal import tell
from tokenroom_protocol.errors import SetupError, TokenroomError
from tokenroom_protocol.text import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (start, client, operator, members, machine):
    app.add_typer(group.app)
app.add_typer(library.app, name="library")
app.add_typer(keys.app, name="keys")
app.add_typer(engine.app, name="engine")
app.add_typer(service.app, name="service")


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
    """Turn your GPU boxes into one cluster for language models. Start with `up`."""


def run() -> None:
    """Run the command line. A bad setting exits with 2, and any other error with 1."""
    try:
        app(prog_name="tokenroom")
    except TokenroomError as error:
        tell(f"tokenroom: {printable(error.message)}", logging.ERROR)
        sys.exit(2 if isinstance(error, SetupError) else 1)
