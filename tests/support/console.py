"""What the operator does to log in to the console."""

from typer.testing import CliRunner

from tokenroom_cli.commands import app


def login_link(url):
    return CliRunner().invoke(app, ["console", "--url", url], catch_exceptions=False).stdout.strip()
