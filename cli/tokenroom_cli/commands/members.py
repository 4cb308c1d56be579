"""The commands that decide who is in the room: `invite`, `join`, `members` and `revoke`."""

from typing import Annotated

import typer

from tokenroom_cli.commands.flags import AsJson, option
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError

app = typer.Typer()


@app.command()
def invite(
    name: Annotated[
        str | None,
        typer.Argument(help="The new member. Without it, the line holds the shared token."),
    ] = None,
    ask_only: Annotated[
        bool, option("--ask-only", text="Let it only ask and list models.")
    ] = False,
    bridge: Annotated[bool, option("--bridge", text="Let it run a bridge too.")] = False,
    address: Annotated[
        list[str] | None, option(metavar="HOST", text="How the other machine reaches the relay.")
    ] = None,
    operator: Annotated[
        bool, option("--operator", text="Let that machine manage models and members too.")
    ] = False,
) -> None:
    """Print the line with which another machine joins this room."""
    from tokenroom_cli.actions import invitation
    from tokenroom_protocol.members import Rights

    if ask_only and (bridge or operator):
        raise SetupError("--ask-only goes with neither --bridge nor --operator. Drop one of them.")
    if name is not None:
        rights = Rights.ASK if ask_only else Rights.BRIDGE if bridge else Rights.SERVE
        invitation.invite_member(Settings.load(), name, rights, address or [], operator=operator)
    elif ask_only or bridge:
        raise SetupError("The shared token may do everything. For less, give a name: invite NAME.")
    else:
        invitation.invite_with_shared_token(Settings.load(), address or [], operator=operator)


@app.command()
def join() -> None:
    """Read an invitation from standard input, and set this machine up for its room."""
    from tokenroom_cli.actions.join import join

    join(Settings.load())


@app.command()
def members(as_json: AsJson = False) -> None:
    """Show the members, what they may do, and who uses the shared token."""
    from tokenroom_cli.actions import members

    members.show(Settings.load(), as_json=as_json)


@app.command()
def revoke(
    name: Annotated[str | None, typer.Argument(help="A member, or an unused invitation.")] = None,
    shared_token: Annotated[
        bool, option("--shared-token", text="End the shared token, but for the hub's own roles.")
    ] = False,
) -> None:
    """Remove a member from the room at once, or end the shared token."""
    from tokenroom_cli.actions import members

    if (name is not None) == shared_token:
        raise SetupError("Give either a member's name or --shared-token.")
    if name is not None:
        members.revoke(Settings.load(), name)
    else:
        members.end_shared_token(Settings.load())
