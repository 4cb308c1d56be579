"""Shows on which cards a model would fit, and with what context, for `tokenroom fit`."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from tokenroom._operator import Operator, RemoteBox
from tokenroom_cli.actions.orders import follow_order, room_or_none
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import print_json, print_lines, print_table
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CardFit, CommandType, Order
from tokenroom_protocol.errors import TokenroomError

_HEADER = ["NODE", "CARD", "HARDWARE", "FITS", "CONTEXT", "LARGEST", "NEEDS", "FREE"]
_VERDICTS = {True: "yes", False: "no", None: "unknown"}


class _Reply(NamedTuple):
    node: str
    cards: Sequence[CardFit] = ()
    error: TokenroomError | None = None


def show(settings: Settings, node: str | None, order: Order, *, as_json: bool) -> None:
    with ProgressDisplay() as progress:
        replies = asyncio.run(_ask_all(settings, node, order, progress))
    errors = [reply.error for reply in replies if reply.error]
    if len(errors) == len(replies) and len({error.message for error in errors}) == 1:
        raise errors[0]
    if as_json:
        print_json({"boxes": list(map(_to_payload, replies))})
        return
    print_table(_HEADER, (_row(reply.node, card) for reply in replies for card in reply.cards))
    for reply in replies:
        remarks = [f"card {card.gpu}: {card.reason}" for card in reply.cards if card.reason]
        remarks += [reply.error.message] if reply.error else []
        print_lines(f"{reply.node}: {remark}" for remark in remarks)


async def _ask_all(
    settings: Settings, node: str | None, order: Order, progress: ProgressDisplay
) -> list[_Reply]:
    async with room_or_none(settings, node) as (room, boxes):
        if room is not None:
            return await asyncio.gather(*(_ask(room, box, order, progress) for box in boxes))
    from tokenroom_cli.actions.local_box import LocalBox

    return [_Reply(settings.node, await LocalBox(settings).fit(order, progress))]


async def _ask(room: Operator, box: RemoteBox, order: Order, progress: ProgressDisplay) -> _Reply:
    try:
        outcome = await follow_order(room, box, CommandType.LOAD, order, progress)
        return _Reply(box.status.node, outcome.fits or [])
    except TokenroomError as error:
        return _Reply(box.status.node, error=error)


def _to_payload(reply: _Reply) -> dict[str, object]:
    cards = [card.to_payload() for card in reply.cards]
    return {"node": reply.node, "cards": cards, "error": reply.error and reply.error.message}


def _row(node: str, card: CardFit) -> list[object]:
    contexts = [card.ctx or None, card.largest_ctx or None]
    sizes = [n if n is None else f"{n / 1e9:.1f} GB" for n in (card.needed_bytes, card.free_bytes)]
    return [node, card.gpu, card.gpu_name, _VERDICTS[card.fits], *contexts, *sizes]
