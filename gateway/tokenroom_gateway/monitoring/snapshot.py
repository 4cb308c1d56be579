"""Takes a snapshot of the cluster's boxes and cards, for metrics and alerts."""

from dataclasses import dataclass

from tokenroom._room_backend import RoomBackend
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.overview import BoxLoad, CardLoad, Overview


@dataclass(frozen=True)
class ClusterSnapshot:
    boxes: list[BoxLoad]
    overview: Overview | None = None
    """A bridge of an earlier release gives none, and lists only the boxes with loaded models."""


async def take_snapshot(room: RoomBackend) -> ClusterSnapshot | None:
    """Ask the bridge. Return None if it or the relay does not answer."""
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
