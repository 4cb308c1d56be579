"""Finds the box that a command means."""

from tokenroom._operator import Operator, RemoteBox
from tokenroom_cli.actions.absent_boxes import sleep_remark
from tokenroom_cli.output.terminal import command_name
from tokenroom_protocol.cards import Rest, instance_id
from tokenroom_protocol.errors import BadRequestError, BoxOfflineError
from tokenroom_protocol.text import shorten


async def choose_box(
    room: Operator, boxes: list[RemoteBox], node: str | None, *, has_flag: bool = True
) -> RemoteBox:
    """Return the box with this name, or the only box that answers if no name is given."""
    chosen = [box for box in boxes if is_meant(box.status.node, node)]
    if len(chosen) == 1:
        return chosen[0]
    listing = await room.bridge_listing()
    asleep = listing.overview.asleep if listing and listing.overview else []
    sleepers = [box for box in asleep if is_meant(box.node, node)]
    if len(sleepers) == 1 and not chosen:
        box = sleepers[0]
        raise BoxOfflineError(f"The box {box.node!r} does not answer. {sleep_remark(box)}")
    if not (boxes or asleep):
        raise BoxOfflineError(
            f"No box answers in this room. Start one with `{command_name()} box`."
        )
    names = [box.status.node for box in boxes]
    names += [f"{box.node} ({box.rest or Rest.ASLEEP})" for box in asleep if box.node not in names]
    ask = "Say which box with --node" if has_flag else "Add the box's name to the command"
    problem = ask if chosen or sleepers else f"No box is called {node!r}"
    raise BadRequestError(f"{problem}. There are: {shorten(', '.join(names), 2000)}.")


def is_meant(name: str, node: str | None) -> bool:
    """Return whether `--node` means the box with this name. Without the flag, any box may be."""
    return node in (None, name, instance_id(name))
