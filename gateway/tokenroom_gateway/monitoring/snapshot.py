"""One look at the cluster, for metrics and alerts, through a bridge of any release."""

from dataclasses import dataclass

from tokenroom._room_backend import RoomBackend
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.overview import BoxLoad, CardLoad, Overview


@dataclass(frozen=True)
class ClusterSnapshot:
    boxes: list[BoxLoad]
    overview: Overview | None = None
    """None from a bridge of an earlier release, which tells only of boxes with loaded models."""


async def survey(room: RoomBackend) -> ClusterSnapshot | None:
    """None if the relay or the bridge does not answer."""
    try:
        if overview := await room.overview():
            return ClusterSnapshot(overview.boxes, overview)
        return ClusterSnapshot(_boxes_of(await room.models()))
    except TokenroomError:
        return None


def _boxes_of(models: list[ModelInfo]) -> list[BoxLoad]:
    cards: dict[str, list[CardLoad]] = {}
    for model in models:
        for card in model.cards:
            load = CardLoad.model_construct(
                model=model.model, gpu=card.gpu, state=card.state, degraded=card.degraded
            )
            cards.setdefault(card.node, []).append(load)
    return [BoxLoad(node=node, online=True, cards=own) for node, own in cards.items()]
