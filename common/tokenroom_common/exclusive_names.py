"""Decides which cards serve a name that stands for several embedding models or rerankers.

Different models' vectors or scores cannot be compared, so only one may answer under a name.
A box applies this rule to its own cards, and the bridge to those of the whole room.
"""

import shlex
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenroom_protocol.cards import LOADED_STATES, CardReport, CardState
from tokenroom_protocol.identity import UNKNOWN, Holder, ModelIdentity

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Choice(Generic[Key]):
    serving: dict[str, ModelIdentity]
    """The model that each name stands for. The next choice starts from it."""
    left_out: dict[Key, ModelIdentity]
    """The cards that must not serve, each with the model that has its name."""


def choose(cards: Mapping[Key, CardReport], before: Mapping[str, ModelIdentity]) -> Choice[Key]:
    """Return the model for each name, and the cards that hold another.

    A name keeps its model from `before` while any card may still hold that model, also one that
    is restarting. Otherwise the name goes to the first of its cards.
    """
    by_name: dict[str, dict[Key, CardReport]] = {}
    for key, card in cards.items():
        if card.may_be_exclusive and card.state != CardState.FAILED:
            by_name.setdefault(card.model, {})[key] = card
    choice = Choice[Key]({}, {})
    for name, named_cards in by_name.items():
        _choose_for(name, named_cards, before.get(name, UNKNOWN), choice)
    return choice


def _choose_for(
    name: str, cards: dict[Key, CardReport], before: ModelIdentity, choice: Choice[Key]
) -> None:
    known = {key: card.identity for key, card in cards.items() if card.identity}
    matching = [key for key in cards if key not in known or not known[key].differs_from(before)]
    # Only a ready card's identity is complete. Until there is one, the name keeps `before`.
    has_ready = any(key in known and cards[key].state == CardState.READY for key in matching)
    model = before if matching and not has_ready else UNKNOWN
    has_served = model != UNKNOWN
    for key in sorted(known, key=lambda key: key not in matching):
        if known[key].differs_from(model):
            choice.left_out[key] = model
        else:
            model = model.completed_by(known[key])
            has_served |= cards[key].state in LOADED_STATES
    if has_served:
        choice.serving[name] = model


def why_left_out(name: str, card: Holder, serving: ModelIdentity) -> str:
    """Return the explanation for the operator, with the way to fix it."""
    unload = shlex.join(["tokenroom", "unload", name, "--node", card.node, "--gpu", card.gpu])
    return (
        f"Card {card.gpu} of {card.node!r} is left out, because {name!r} stands for "
        f"{serving.describe()} and this card has {card.identity.describe()}. "
        f"Their {serving.output_name} cannot be mixed. "
        "Load the same model on it, or give its model another name. "
        f"If it is pinned, `{unload}` frees the card."
    )
