"""Refuses or warns about a load if other cards hold a different model under its name."""

from collections.abc import Iterable

from tokenroom_boxagent.cards.box import Box
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.identity import MOST_HOLDERS, RANK_POOLING, Holder, ModelIdentity


def check_load(
    box: Box, name: str, gpu: str, identity: ModelIdentity | None, elsewhere: Iterable[Holder]
) -> str:
    """Refuse a second embedding model or reranker under one name. Warn of any other clash.

    The warning is empty if there is no clash. `gpu` is the card that gets the model, so what that
    card holds now does not count. `elsewhere` has the cards of other boxes.
    """
    if identity is None:
        return ""
    here = [
        Holder(node=box.node, gpu=card.gpu, identity=card.identity)
        for card in box.report().models
        if card.model == name
        and card.gpu != gpu
        and card.identity
        and card.state != CardState.FAILED
    ]
    holders = [*here, *elsewhere]
    others = [holder for holder in holders if holder.identity.differs_from(identity)]
    if identity.is_exclusive and (rivals := [o for o in others if o.identity.is_exclusive]):
        kind = "reranker" if identity.pooling == RANK_POOLING else "embedding model"
        raise BadRequestError(
            f"{name!r} already stands for {_listed(rivals)}, and {identity.describe()} is a "
            f"different {kind}. Their {identity.output_name} cannot be mixed. Choose another name, "
            f"or first unload {name!r} from the other cards."
        )
    if others:
        return (
            f"Warning: {name!r} also stands for a different model, {_listed(others)}. "
            "Either may answer a request, and neither continues the other's answers. "
            "Give each a name of its own."
        )
    return ""


def _listed(holders: list[Holder]) -> str:
    return " and ".join(holder.describe() for holder in holders[:MOST_HOLDERS])
