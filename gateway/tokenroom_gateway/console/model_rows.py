"""The home page's list of models, which also has those that should be served and are not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tokenroom_protocol.cards import GIVEN_BACK, SLEEPING, CardState, ModelInfo, ModelState, Rest
from tokenroom_protocol.overview import AsleepBox, BoxLoad, CardLoad
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.kinds import KINDS


@dataclass(frozen=True)
class ModelRow:
    name: str
    ctx: int
    cards: int
    """This counts the cards of drained and lost boxes too."""
    ready: int = 0
    abilities: list[str] = field(default_factory=list)
    state: str | None = None
    """A `ModelState`, for a model of the library. A `Rest`, if all its cards rest."""
    resting: int = 0
    """How many of its cards rest."""
    vendors: list[str] = field(default_factory=list)

    @property
    def loads_on_demand(self) -> bool:
        return self.state in (
            ModelState.UNLOADED,
            ModelState.FETCHING,
            ModelState.LOADING,
            *SLEEPING,
        )


def model_rows(models: list[ModelInfo], boxes: Sequence[BoxLoad]) -> list[ModelRow]:
    expected: dict[str, list[CardLoad]] = {}
    for is_online, card in ((box.online, card) for box in boxes for card in box.cards):
        # The library's models come and go, so one that is loading or lost is no trouble.
        is_expected = card.unpinned_mib is None or (is_online and card.state != CardState.LOADING)
        if is_expected and card.state != CardState.UNLOADING:
            expected.setdefault(card.model, []).append(card)
    rows = {name: ModelRow(name, cards[0].ctx, len(cards)) for name, cards in expected.items()}
    for model in models:
        passing = (CardState.LOADING, CardState.UNLOADING) if model.state else ()
        cards = [card for card in model.cards if card.state not in passing]
        count = max(len(cards), len(expected.get(model.model, ())))
        rows[model.model] = ModelRow(
            model.model,
            model.ctx,
            count,
            model.available,
            _abilities(model),
            state=model.shown_state if model.state or model.asleep else None,
            resting=sum(card.state in list(Rest) for card in cards),
            vendors=model.vendors,
        )
    return [rows[name] for name in sorted(rows)]


def agent_rows(agents: Iterable[ModelInfo]) -> list[ModelRow]:
    return [replace(row, abilities=["agent", *row.abilities]) for row in model_rows([*agents], [])]


def trouble(rows: list[ModelRow], boxes: Sequence[BoxLoad]) -> str:
    """Say what is wrong, if anything. It names no box, because the page needs no key."""
    lost = sum(not box.online and box.rest not in SLEEPING for box in boxes)
    drained = sum(any(c.shown_state == CardState.DRAINING for c in box.cards) for box in boxes)
    sentences = [
        f"{count} {'box is' if count == 1 else 'boxes are'} {state}."
        for count, state in ((lost, "offline"), (drained, "drained"))
        if count
    ]
    if stuck := sum(isinstance(box, AsleepBox) and bool(box.fault) for box in boxes):
        sentences.append(f"{stuck} {'box' if stuck == 1 else 'boxes'} did not wake.")
    unserved = [
        f"{row.name} ({row.state})" if row.state in GIVEN_BACK else row.name
        for row in rows
        if not (row.ready or row.loads_on_demand)
    ]
    if unserved:
        sentences.append(f"No card serves {shorten(', '.join(unserved))}.")
    elif not sentences and any(0 < row.ready < row.cards - row.resting for row in rows):
        sentences.append("Some cards are not ready.")
    return " ".join(sentences)


def _abilities(model: ModelInfo) -> list[str]:
    """Return what a model can do: its kinds of work, and then its capabilities."""
    kinds = [k.capability or k.name for k in KINDS if k.takes_slot and model.can(k.name)]
    infill = ["infill"] if model.can("infill") else []
    return list(dict.fromkeys([*kinds, *infill, *(model.capabilities or ())]))
