"""Finds the names in a room that stand for more than one model."""

from collections.abc import Iterable

from tokenroom_protocol.cards import BoxReport, CardState
from tokenroom_protocol.identity import MOST_HOLDERS, Holder
from tokenroom_protocol.overview import Overview


def holders_by_name(
    boxes: Iterable[BoxReport], overview: Overview | None
) -> dict[str, list[Holder]]:
    """Return, for each name, the working cards whose model is known.

    The bridge's view comes first. It knows which cards it leaves out, and it has measured the
    vectors of boxes that are too old to report their model.
    """
    cards = {(box.node, card.gpu, card.model): card for box in boxes for card in box.models}
    for box in overview.boxes if overview else ():
        if box.online:
            cards |= {(box.node, c.gpu, c.model): c for c in box.cards if c.identity}
    holders: dict[str, list[Holder]] = {}
    for (node, gpu, name), card in cards.items():
        if card.identity and card.state != CardState.FAILED:
            holders.setdefault(name, []).append(Holder(node=node, gpu=gpu, identity=card.identity))
    return holders


def one_per_model(holders: Iterable[Holder]) -> list[Holder]:
    """Return the first card for each identity, up to the number that an order may carry."""
    first = {holder.identity: holder for holder in reversed(list(holders))}
    return sorted(first.values(), key=lambda holder: (holder.node, holder.gpu))[:MOST_HOLDERS]


def clash_warnings(boxes: Iterable[BoxReport], overview: Overview | None) -> list[str]:
    """Return the lines for `status`: the cards left out, and the names with several models."""
    lines = [
        card.left_out
        for box in (overview.boxes if overview else ())
        for card in box.cards
        if box.online and card.left_out
    ]
    for name, holders in sorted(holders_by_name(boxes, overview).items()):
        holders = one_per_model(holders)
        clashing = [a for a in holders if any(a.identity.differs_from(b.identity) for b in holders)]
        if not clashing:
            continue
        output = clashing[0].identity.output_name
        effect = (
            f"Only a bridge of this release or later keeps their {output} apart."
            if all(holder.identity.is_exclusive for holder in clashing)
            else "Either may answer a request, and neither continues the other's answers."
        )
        models = " and ".join(holder.describe() for holder in clashing)
        lines.append(
            f"Warning: {name!r} stands for different models: {models}. {effect} "
            "Give each a name of its own."
        )
    return lines
