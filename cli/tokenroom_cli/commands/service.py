"""`tokenroom service`: the commands that keep a role running in the background."""

from typing import Annotated, Literal

import typer

app = typer.Typer(no_args_is_help=True, help="Keep a role running, with systemd or launchd.")

Role = Annotated[
    Literal["up", "hub", "relay", "bridge", "box", "gateway", "forward"],
    typer.Argument(
        metavar="ROLE",
        help="up, relay, bridge, box, gateway or forward. Or hub: `up --no-box` with the relay "
        "on every address.",
    ),
]


@app.command(context_settings={"ignore_unknown_options": True})
def install(
    role: Role,
    flags: Annotated[
        list[str] | None, typer.Argument(help="The role's own flags, such as --node cellar.")
    ] = None,
) -> None:
    """Start a role now and at every boot. Run it again to change the flags."""
    from tokenroom_cli.commands import start
    from tokenroom_cli.service import installer

    installer.install(role, flags or [], start.app)


@app.command()
def uninstall(role: Role) -> None:
    """Stop a role's service and remove it. The room and the models stay."""
    from tokenroom_cli.service import installer

    installer.uninstall(role)
