"""Joins the library with what the boxes and the bridge report, for `status` and the console."""

from tokenroom._operator import RemoteBox
from tokenroom_protocol.cards import CardInfo, ModelInfo, ModelState
from tokenroom_protocol.library import FIRST_BOX_VERSION, Entry, Library
from tokenroom_protocol.overview import ModelListing
from tokenroom_protocol.weights import Transfer
from tokenroom_protocol.wire import CamelWire

_NO_BRIDGE = "No bridge of this release answers, so nothing loads it."
_NOT_LISTED = "The bridge has not heard of it yet."


class NodeTransfer(Transfer):
    node: str


class ModelView(CamelWire):
    """A model of the library, and where it is."""

    model: str
    source: str
    sha256: str
    """Of its first file."""
    size: int
    capabilities: list[str]
    copies: int
    idle_s: float | None = None
    ctx: int | None = None
    options: str = ""
    state: str
    """A `ModelState`, or `asleep` or `waking`."""
    reason: str | None = None
    unload_in_s: float | None = None
    cards: list[CardInfo]
    on_disk: list[str]
    """The boxes that have its files."""
    transfers: list[NodeTransfer]


def view_of(
    library: Library, boxes: list[RemoteBox], listing: ModelListing | None
) -> list[ModelView]:
    listed = {info.model: info for info in listing.models if info.is_in_library} if listing else {}
    has_bridge = listing is not None and (listing.version or 0) >= FIRST_BOX_VERSION
    unlisted = _NOT_LISTED if has_bridge else _NO_BRIDGE
    return [_view(entry, boxes, listed.get(entry.model), unlisted) for entry in library.entries]


def _view(entry: Entry, boxes: list[RemoteBox], info: ModelInfo | None, unlisted: str) -> ModelView:
    statuses, sources = [box.status for box in boxes], [w.source for w in entry.all_weights]
    return ModelView(
        model=entry.model,
        source=entry.weights.source,
        sha256=entry.weights.parts[0].sha256,
        size=sum(weights.size for weights in entry.all_weights),
        capabilities=info.capabilities or [] if info else entry.traits.capabilities,
        copies=entry.copies,
        idle_s=entry.idle_s,
        ctx=entry.ctx,
        options=entry.options.describe() if entry.options else "",
        state=info.shown_state if info else ModelState.UNAVAILABLE,
        reason=info.reason if info else unlisted,
        unload_in_s=info.unload_in_s if info else None,
        cards=info.cards if info else [],
        on_disk=[s.node for s in statuses if s.library and entry.model in s.library.on_disk],
        transfers=[
            NodeTransfer(node=status.node, **dict(transfer))
            for status in statuses
            for transfer in (status.detail.transfers if status.detail else ())
            if transfer.source in sources
        ],
    )
