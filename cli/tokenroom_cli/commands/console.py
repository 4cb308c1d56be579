"""`tokenroom console`: a link that logs one browser in as the operator."""

import time
from typing import Annotated
from urllib.parse import urlsplit

import typer

from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError

app = typer.Typer()


@app.command()
def console(
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="How your browser reaches the gateway. Default: as the settings have it.",
        ),
    ] = None,
) -> None:
    """Print a link that logs a browser in to the dashboard as the operator."""
    from tokenroom_cli.roles.ports import address_for_locals
    from tokenroom_common.signing import OperatorKey
    from tokenroom_gateway.console import login_codes

    settings = Settings.load()
    local = f"http://{address_for_locals(settings.gateway_host, settings.gateway_port)}"
    origin = _origin_of(url or local)
    if (key := OperatorKey.load(settings.home)) is None:
        raise SetupError(
            f"There is no operator's key in {settings.home}. Run this where `{command_name()} up` "
            "or `relay` runs, or join this machine with `tokenroom invite --operator`."
        )
    # In the fragment, which a browser sends to no server and so to no log.
    print(f"{origin}/dashboard#login={login_codes.make(key, time.time())}")
    tell(
        f"Open it within {settings.limits.login_code_s:g} seconds. It works once. If the gateway "
        "has another address, paste the link under 'Log in' on its page."
    )


def _origin_of(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass
    raise SetupError("--url should be the gateway's address, such as https://llm.example.com.")
