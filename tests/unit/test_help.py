import pytest
from typer.main import get_command
from typer.testing import CliRunner

from tokenroom_cli.commands import app


def command_lines(command, words=()):
    """Yield the words that name a command, and those of every command under it."""
    yield words
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(subcommand, (*words, name))


@pytest.mark.parametrize("words", list(command_lines(get_command(app))), ids=" ".join)
def test_every_command_shows_its_help(words):
    shown = CliRunner().invoke(app, [*words, "--help"], prog_name="tokenroom")
    assert shown.exit_code == 0, shown.output
    assert " ".join(["Usage: tokenroom", *words]) in shown.output
