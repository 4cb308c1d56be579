"""Adds the library's models to the model list, each with its state and the reason for it."""

from collections.abc import Mapping

from tokenroom_bridge.library.facts import ModelFacts
from tokenroom_bridge.library.options import Survey
from tokenroom_protocol.cards import CardInfo, CardReport, CardState, ModelInfo, ModelState, Rest
from tokenroom_protocol.library import Entry

Reasons = Mapping[tuple[str, str, str], str]
"""Why each model was loaded, by node, card and model."""


def unloaded(entry: Entry, last_report: CardReport | None = None) -> ModelInfo:
    """Describe a model that no card has. What a card once said is better than its files."""
    known = last_report or entry.traits
    return ModelInfo(
        model=entry.model,
        ctx=last_report.ctx if last_report else entry.ctx or 0,
        capabilities=known.capabilities,
        features=known.features,
        size=entry.weights.size,
        modified=entry.added or None,
        state=ModelState.UNLOADED,
    )


def with_state(
    info: ModelInfo, model: ModelFacts, survey: Survey, wait: str | None, reasons: Reasons
) -> ModelInfo:
    """Return a model's entry with its state. `wait` is what the last plan had it wait for."""
    copies = survey.copies.get(model.name, [])
    listed = {(card.node, card.gpu): card for card in info.cards}
    for place, resident in copies:
        key = place.node, place.gpu
        card = listed.get(key) or CardInfo(node=place.node, gpu=place.gpu, state=CardState.LOADING)
        usual = (
            "`--copies` keeps it." if (place, model.name) in survey.kept else "It was asked for."
        )
        why = reasons.get((*key, model.name), usual)
        leaving = " It gives way once its answers have ended." if resident.held else ""
        listed[key] = card.model_copy(update={"reason": why + leaving})
    cards = [c if c.reason else c.model_copy(update=_other(c)) for c in listed.values()]

    reason, unload_in_s = wait, None
    if info.is_loaded:
        state = ModelState.LOADED
        if model.idle_limit_s is not None and copies and not (model.copies or model.pinned_on):
            unload_in_s = max(model.idle_limit_s - min(r.idle_s for _, r in copies), 0)
    elif copies or model.pinned_on:
        state = ModelState.LOADING
    elif model.name in survey.fetching:
        state, reason = ModelState.FETCHING, f"{survey.fetching[model.name]!r} fetches its files."
    elif obstacle := survey.obstacle(model):
        state, reason = ModelState.UNAVAILABLE, obstacle.reason
    elif not model.has_source and model.waiting_s is None:
        state, reason = ModelState.UNAVAILABLE, "No box that is online has its files."
    else:
        state, reason = ModelState.UNLOADED, wait or "It is loaded when it is asked for."
    fields = {"state": state, "reason": reason, "cards": cards, "unload_in_s": unload_in_s}
    return info.model_copy(update=fields)


def asleep(info: ModelInfo, node: str) -> ModelInfo:
    reason = f"A request for it wakes {node!r}."
    return info.model_copy(update={"state": ModelState.UNLOADED, "asleep": True, "reason": reason})


def _other(card: CardInfo) -> dict[str, str]:
    if card.state in list(Rest):
        return {"reason": f"Its card is {card.state}."}
    is_leaving = card.state in (CardState.UNLOADING, CardState.DRAINING)
    return {"reason": "It is leaving." if is_leaving else "It is pinned."}
