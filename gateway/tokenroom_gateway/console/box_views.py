"""Describes boxes as JSON for the dashboard, from their own status and the bridge's figures."""

from tokenroom._operator import RemoteBox
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.cards import SLEEPING, CardReport, CardState, Rest, instance_id
from tokenroom_protocol.commands import KEPT_SAMPLES, BoxDetail, BoxStatus, CardDetail, Device
from tokenroom_protocol.overview import AsleepBox, BoxLoad, CardLoad, ModelListing

_NO_DETAIL = BoxDetail(cpu=Device(id="cpu", kind="cpu", name=""))
_SHOWN_NOTICES = 20


def boxes(answering: list[RemoteBox], listing: ModelListing | None) -> list[Json]:
    """Describe the boxes that are online or asleep."""
    overview = listing.overview if listing else None
    listed = [*overview.awake, *overview.asleep, *overview.gone] if overview else []
    loads = {load.node: load for load in listed if load.online}
    away = {load.node for load in listed} - loads.keys()
    answering = [box for box in answering if box.status.node not in away]
    present = [_box(box, loads.pop(box.status.node, None)) for box in answering]
    # A box with a slow connection may not answer us in time, but the bridge still lists it.
    present += [from_bridge(load) for load in loads.values()]
    present += map(_sleeping, overview.asleep if overview else ())
    library = {info.model for info in listing.models if info.is_in_library} if listing else set()
    for box in answering:  # without a bridge, the boxes still know the names
        library.update(box.status.library.on_disk if box.status.library else ())
    for card in (card for box in present for card in box["cards"] if card.get("givesWay")):
        card["fromLibrary"] = card["model"] in library  # the starter model gives way too
    return present


def _sleeping(load: AsleepBox) -> Json:
    about = {"neighbours": load.neighbours, "wakeFault": load.fault}
    return from_bridge(load) | about | {"state": load.rest or Rest.ASLEEP}


def absent(box: Json, gone_s: float) -> Json:
    """Return a box's last description, changed to show that nobody tells of it any more."""
    # A new bridge learns of a sleeping box only when a neighbour speaks of it.
    state = Rest.ASLEEP if box["state"] in SLEEPING and not box["wakeFault"] else "offline"
    stopped: Json = {"state": state, "running": 0, "devices": [], "fault": "", "yielded": None}
    return box | {
        "state": state,
        "neighbours": None,
        "staysAwake": None,
        "goneMs": round(gone_s * 1000),
        "takesOrders": False,
        "cards": [_aged(card, box, gone_s) | stopped for card in box["cards"]],
        "pastCards": [_aged(card, box, gone_s) for card in box["pastCards"]],
        "operations": [],
        "transfers": [],
        "stored": [],
    }


def history(box: Json, gone_s: float) -> list[Json]:
    """Return what the chart still shows of a box that was described this long ago."""
    cards = [_aged(card, box, gone_s) for card in box["cards"] + box["pastCards"]]
    return [card for card in cards if any(card["tokensPerS"])]


def _aged(card: Json, box: Json, gone_s: float) -> Json:
    zeros = [0] * min(round(gone_s / box["sampleS"]), KEPT_SAMPLES)
    return card | {"tokensPerS": (card["tokensPerS"] + zeros)[-KEPT_SAMPLES:]}


def from_bridge(load: BoxLoad) -> Json:
    """Describe a box that only the bridge has told us of."""
    models = list[CardReport](load.cards)
    status = BoxStatus(
        instance_id=instance_id(load.node), node=load.node, models=models, rest=load.rest
    )
    return _box(RemoteBox(None, status), load)


def _box(box: RemoteBox, load: BoxLoad | None) -> Json:
    status, detail = box.status, box.status.detail or _NO_DETAIL
    measured = {(card.gpu, card.model): card for card in load.cards} if load else {}
    cards = [_card(card, detail, measured.get((card.gpu, card.model))) for card in status.models]
    taken = {name for card in status.models for name in card.gpu.split(",")}
    places: list[Json] = [{"gpu": device.id, "gpuName": device.name} for device in detail.devices]
    places += [
        {"gpu": e.gpu, "gpuName": e.address, "fault": e.fault, "attached": True}
        for e in detail.engines
    ]
    cards += [
        place | _empty(place["gpu"], status, detail)
        for place in places
        if place["gpu"] not in taken
    ]
    # A box of an earlier release reports draining only in its cards' states.
    draining = detail.draining or any(c.shown_state == CardState.DRAINING for c in status.models)
    return {
        "node": status.node,
        "state": status.rest or ("draining" if draining else "online"),
        "staysAwake": detail.stays_awake,
        "wakeFault": None,
        "address": box.address,
        "takesOrders": box.address is not None,
        "sampleS": detail.heartbeat_s,
        "cards": sorted(
            cards, key=lambda card: ("model" not in card, card["gpu"].zfill(2), card.get("model"))
        ),
        "pastCards": [card.to_payload() for card in detail.past_cards],
        "places": places,
        "operations": [op.to_payload() for op in detail.operations if not op.read_only],
        "transfers": [transfer.to_payload() for transfer in detail.transfers],
        "notices": [notice.to_payload() for notice in detail.notices[-_SHOWN_NOTICES:]],
        "stored": _stored(detail),
    }


def _empty(gpu: str, status: BoxStatus, detail: BoxDetail) -> Json:
    yielded = _why_yielded(gpu, detail)
    state = status.rest or ("empty" if yielded is None else Rest.YIELDED)
    return {"state": state, "yielded": yielded, "tokensPerS": [], "devices": _devices(gpu, detail)}


def _why_yielded(gpu: str, detail: BoxDetail) -> str | None:
    return next((detail.yielded[name] for name in gpu.split(",") if name in detail.yielded), None)


def _stored(detail: BoxDetail) -> list[Json]:
    """Describe the models on disk. Only downloads can be removed.

    A box of an earlier release reads a source as a model's name first, and would delete that
    model's files. So a source that is also another row's name is left to `remove --source`.
    """
    names = {stored.model for stored in detail.stored if stored.model != stored.source}
    arriving = {transfer.source for transfer in detail.transfers}
    return [
        stored.to_payload()
        | {"removable": stored.source.startswith("hf:") and stored.source not in names}
        for stored in detail.stored
        if stored.source not in arriving
    ]


def _card(report: CardReport, detail: BoxDetail, measured: CardLoad | None) -> Json:
    same = (card for card in detail.cards if (card.gpu, card.model) == (report.gpu, report.model))
    running = measured.running if measured else 0
    own = next(same, None) or CardDetail(model=report.model, gpu=report.gpu, in_flight=running)
    state = "degraded" if report.degraded and report.shown_state == "ready" else report.shown_state
    left_out = measured and measured.left_out  # only the bridge knows of clashes between boxes
    return {
        "gpu": report.gpu,
        "gpuName": report.gpu_name,
        "model": report.model,
        "state": CardState.FAILED if left_out else state,
        "yielded": _why_yielded(report.gpu, detail),
        "hosted": report.hosted,
        "givesWay": report.unpinned_mib is not None or report.model == detail.starter,
        "quant": report.identity and report.identity.quant,
        "ctx": report.ctx,
        "slots": report.slots,
        "running": own.in_flight,
        "source": own.source,
        "options": own.options,
        "fault": own.fault or left_out,
        "tokensPerS": own.tokens_per_s,
        "writesPerS": measured and measured.writes_per_s,
        "devices": _devices(report.gpu, detail),
    }


def _devices(gpu: str, detail: BoxDetail) -> list[Json]:
    return [device.to_payload() for device in detail.devices if device.id in gpu.split(",")]
