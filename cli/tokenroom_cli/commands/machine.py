"""The commands that set up and check this machine: `via`, `console` and `doctor`."""

import time
from typing import Annotated
from urllib.parse import urlsplit

import typer

from tokenroom_cli.commands.flags import AsJson, option
from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError

app = typer.Typer()


@app.command()
def via() -> None:
    """Read a forwarder's line from standard input, and save it for the hub on this machine."""
    from tokenroom_cli.actions.via import save_line

    save_line(Settings.load())


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the hardware, the engines and the room."""
    from tokenroom_cli.actions.doctor import run_checks

    raise typer.Exit(0 if run_checks(Settings.load(), as_json=as_json) else 1)


@app.command()
def console(
    url: Annotated[
        str | None,
        option("--url", metavar="URL", text="The gateway's address, as your browser reaches it."),
    ] = None,
) -> None:
    """Print a link that logs a browser in to the dashboard as the operator."""
    from tokenroom_cli.roles.ports import local_address
    from tokenroom_common.signing import OperatorKey
    from tokenroom_gateway.console import login_codes

    settings = Settings.load()
    origin = _origin(url or f"http://{local_address(settings.gateway_host, settings.gateway_port)}")
    if (key := OperatorKey.load(settings.home)) is None:
        raise SetupError(
            f"There is no operator's key in {settings.home}. Run this where `{command_name()} up` "
            "or `relay` runs, or join this machine with `tokenroom invite --operator`."
        )
    # Browsers send the fragment to no server, so the code reaches no log.
    print(f"{origin}/dashboard#login={login_codes.make(key, time.time())}")
    tell(
        f"Open it within {settings.limits.login_code_s:g} seconds. It works once. If the gateway "
        "has another address, paste the link under 'Log in' on its page."
    )


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass
    raise SetupError("--url should be the gateway's address, such as https://llm.example.com.")
