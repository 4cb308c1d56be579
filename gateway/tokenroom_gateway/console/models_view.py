"""Describes the library, and what each card holds, as JSON for the models page."""

from tokenroom._library_view import view_of
from tokenroom._operator import RemoteBox
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console import box_views
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.console.library_editing import newest_version
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.cards import SLEEPING

_BOX_FIELDS = ("node", "state", "places", "operations", "transfers", "wakeFault")


async def models_state(dashboard: Dashboard, key: OperatorKey | None) -> Json:
    """`key` is the gateway's, by which it checks the library's signature."""
    bridge, answering = await dashboard.ask_room()
    boxes = box_views.boxes(answering, bridge.listing)
    present = {box["node"] for box in boxes}
    online = {box["node"] for box in boxes if box["state"] not in SLEEPING}
    answering = [box for box in answering if box.status.node in online]
    library = await dashboard.library.current(key, answering)
    return {
        "fault": bridge.fault,
        "linked": dashboard.is_linked,
        "refusal": dashboard.refusal,
        "isUnread": library.version < newest_version(answering),
        "models": [view.to_payload() for view in view_of(library, answering, bridge.listing)],
        "additions": [task.describe() for task in dashboard.tasks.additions()],
        "boxes": [_without_history(box) for box in sorted(boxes, key=lambda box: box["node"])],
        "lost": sorted({box.node for box in bridge.lost} - present),
        "sources": _sources(answering),
    }


def _without_history(box: Json) -> Json:
    cards = [{k: v for k, v in card.items() if k != "tokensPerS"} for card in box["cards"]]
    return {name: box[name] for name in _BOX_FIELDS} | {"cards": cards}


def _sources(boxes: list[RemoteBox]) -> list[Json]:
    """List the whole models that are on the boxes' disks, each once."""
    sources: dict[str, Json] = {}
    for box in boxes:
        if (detail := box.status.detail) is None:
            continue
        stored = [{"source": s.source, "model": s.model} for s in detail.stored if not s.partial]
        for model in [*(found.to_payload() for found in detail.found), *stored]:
            known = sources.setdefault(model["source"], {"nodes": []})
            known |= model | {"nodes": sorted({*known["nodes"], box.status.node})}
    return [sources[source] for source in sorted(sources)]
