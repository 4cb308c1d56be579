"""Takes a snapshot of the cluster's boxes and cards, for metrics and alerts."""

from dataclasses import dataclass

from tokenroom._room_backend import RoomBackend
from tokenroom_protocol.cards import SLEEPING, ModelInfo, Rest
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.overview import BoxLoad, CardLoad, Overview


@dataclass(frozen=True)
class ClusterSnapshot:
    boxes: list[BoxLoad]
    """This includes the sleeping ones."""
    overview: Overview | None = None
    """A bridge of an earlier release gives none, and lists only the boxes with loaded models."""
    is_withheld: bool = False
    """Whether the relay kept the overview from this gateway, which is an ask-only member."""

    @property
    def boxes_for_alerts(self) -> list[BoxLoad]:
        """An ask-only member cannot tell a lost box from one that unloaded its last model."""
        return [] if self.is_withheld else self.boxes


async def take_snapshot(room: RoomBackend) -> ClusterSnapshot | None:
    """Ask the bridge. Return None if it or the relay does not answer."""
    try:
        if overview := await room.overview():
            return ClusterSnapshot([*overview.awake, *overview.asleep], overview)
        listing = await room.listing()
    except TokenroomError:
        return None
    # Every bridge that names its version has an overview.
    return ClusterSnapshot(_boxes_of(listing.models), is_withheld=listing.version is not None)


def _boxes_of(models: list[ModelInfo]) -> list[BoxLoad]:
    cards: dict[str, list[CardLoad]] = {}
    for model in models:
        for card in model.cards:
            load = CardLoad.model_construct(
                model=model.model,
                gpu=card.gpu,
                state=card.state,
                degraded=card.degraded,
                hosted=card.hosted,
            )
            cards.setdefault(card.node, []).append(load)
    return [_box_of(node, own) for node, own in cards.items()]


def _box_of(node: str, cards: list[CardLoad]) -> BoxLoad:
    rest = next((card.state for card in cards if card.state in (Rest.PAUSED, *SLEEPING)), None)
    return BoxLoad(node=node, online=rest not in SLEEPING, cards=cards, rest=rest)
