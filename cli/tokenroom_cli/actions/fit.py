"""`fit`: on which cards of the room a model would fit, and with what context."""

import asyncio
from dataclasses import dataclass, field

from tokenroom._operator import Operator, RemoteBox
from tokenroom_cli.actions.orders import follow, room_or_none
from tokenroom_cli.actions.status import choose_box
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import print_json, print_table
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CardFit, CommandType, Order
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.text import printable

_HEADER = ["NODE", "CARD", "HARDWARE", "FITS", "CONTEXT", "LARGEST", "NEEDS", "FREE"]
_VERDICTS = {True: "yes", False: "no", None: "unknown"}


@dataclass(frozen=True)
class _Answer:
    node: str
    cards: list[CardFit] = field(default_factory=list)
    error: TokenroomError | None = None


def show(settings: Settings, node: str | None, order: Order, *, as_json: bool) -> None:
    with ProgressDisplay() as progress:
        answers = asyncio.run(_ask_all(settings, node, order, progress))
    errors = [answer.error for answer in answers if answer.error]
    if len(errors) == len(answers) and len({error.message for error in errors}) == 1:
        raise errors[0]
    if as_json:
        print_json({"boxes": list(map(_to_payload, answers))})
        return
    print_table([_HEADER, *([a.node, *_cells(card)] for a in answers for card in a.cards)])
    for answer in answers:
        remarks = [f"card {card.gpu}: {card.reason}" for card in answer.cards if card.reason]
        for remark in [answer.error.message] if answer.error else remarks:
            print(printable(f"{answer.node}: {remark}"))


async def _ask_all(
    settings: Settings, node: str | None, order: Order, progress: ProgressDisplay
) -> list[_Answer]:
    async with room_or_none(settings, node) as (room, boxes):
        if room is not None:
            asked = [choose_box(boxes, node)] if node else boxes
            return await asyncio.gather(*(_ask(room, box, order, progress) for box in asked))
    from tokenroom_cli.actions.local_box import ThisMachine

    return [_Answer(settings.node, await ThisMachine(settings).fit(order, progress))]


async def _ask(room: Operator, box: RemoteBox, order: Order, progress: ProgressDisplay) -> _Answer:
    try:
        outcome = await follow(room, box, CommandType.LOAD, order, progress)
        return _Answer(box.status.node, outcome.fits or [])
    except TokenroomError as error:
        return _Answer(box.status.node, error=error)


def _to_payload(answer: _Answer) -> dict[str, object]:
    cards = [card.to_payload() for card in answer.cards]
    return {"node": answer.node, "cards": cards, "error": answer.error and answer.error.message}


def _cells(card: CardFit) -> list[str]:
    contexts = [str(ctx or "-") for ctx in (card.ctx, card.largest_ctx)]
    sizes = [
        "-" if n is None else f"{n / 1e9:.1f} GB" for n in (card.needed_bytes, card.free_bytes)
    ]
    return [card.gpu, card.gpu_name, _VERDICTS[card.fits], *contexts, *sizes]
