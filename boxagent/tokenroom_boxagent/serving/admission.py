"""Decides whether the box takes a request, and which of its cards gets it."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_common.open_files import OTHER_FILES, open_file_limit
from tokenroom_protocol import errors
from tokenroom_protocol.cards import LOADED_STATES, CardState
from tokenroom_protocol.errors import (
    ModelNotLoadedError,
    NoModelLoadedError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.jobs import Dispatch
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Work
from tokenroom_protocol.work.kinds import WorkKind, features_of, kind_of


class Admission:
    def __init__(self, box: Box) -> None:
        self._box = box
        self._held = Counter[tuple[str, bool]]()
        """The requests that run or wait, by model and by whether they take a slot."""
        self._held_bytes = 0
        self._most_files = open_file_limit()

    def models_meant(self, kind: WorkKind, model: str | None, *, hosted: bool = False) -> list[str]:
        """Return the box's models that a request could mean. It can be served if there is one.

        Without a model's name, it means none that a vendor serves, unless `hosted` allows that.
        """
        box = self._box
        working = [
            c for c in box.cards if c.state != CardState.FAILED and not box.gives_back(c.gpu)
        ]
        if not (model or hosted):
            leaving = {card.model for card in box.cards if card.hosted}
            working = [card for card in working if card.model not in leaving]
        models = {card.model: card.engine_model.capabilities for card in working}
        return [name for name in models if name == model] if model else kind.likely_models(models)

    @contextlib.contextmanager
    def admit(self, kind: WorkKind, model: str | None, size: int) -> Iterator[str]:
        """Count a request against the box's limits while the block runs, and yield its model."""
        limits, names = self._box.limits, self.models_meant(kind, model)
        if not model and (hosted := {card.model for card in self._box.cards if card.hosted}):
            own = [card for card in self._box.cards if not card.hosted]
            if not any(kind.suits(card.engine_model.capabilities) for card in own):
                names = self.models_meant(kind, model, hosted=True)  # there is nothing else
            elif not names:
                raise errors.hosted_model_required(hosted)
        if len(names) != 1:
            raise errors.model_required(names) if names else self._not_loaded(model)
        key = (names[0], kind.takes_slot)
        slots = sum(card.engine_model.slots for card in self._box.cards if card.model == names[0])
        if self._held[key] >= slots + limits.waiting_per_model:
            raise errors.overloaded("waiting_per_model", limits.waiting_per_model)
        # Each request takes a file for its engine. The other half are for HTTP clients.
        if self._most_files and self._held.total() >= max((self._most_files - OTHER_FILES) // 2, 1):
            raise errors.overloaded("`ulimit -n`", self._most_files)
        if self._held_bytes + size > limits.waiting_bytes:
            raise errors.overloaded("waiting_bytes", limits.waiting_bytes)
        self._held[key] += 1
        self._held_bytes += size
        self._box.note_activity()
        try:
            yield names[0]
        finally:
            self._held[key] -= 1
            if not self._held[key]:
                del self._held[key]
            self._held_bytes -= size
            self._box.note_activity()

    async def choose_card(self, work: Work[Any], model: str, dispatch: Dispatch) -> Card:
        """Return the least busy ready card with the model. A direct request may wait for one."""
        box, kind, features = self._box, kind_of(work), features_of(work)
        while True:
            if box.is_closed:
                raise OverloadedError(f"The box {box.node!r} is draining, and takes no requests.")
            if box.is_asleep and not dispatch.job:  # it has yet to notice that it is awake
                await box.changed.wait()
                continue
            holders = [c for c in box.cards if c.model == model and dispatch.gpu in (None, c.gpu)]
            holders = [card for card in holders if not (card.left_out or box.rest_of(card.gpu))]
            able = [c for c in holders if not c.warm or features <= c.engine_model.features]
            if holders and not able:
                raise unsupported(model, features - holders[0].engine_model.features)
            holders = able
            if ready := [card for card in holders if card.state == CardState.READY]:
                return min(ready, key=lambda card: (bool(card.hosted), card.in_flight))
            if holders and not kind.takes_slot:
                return holders[0]
            # A bridge can look elsewhere. A direct request has only this box to wait for.
            if dispatch.job or all(card.state == CardState.FAILED for card in holders):
                raise self._not_loaded(model)
            await box.changed.wait()

    def _not_loaded(self, model: str | None) -> TokenroomError:
        box, node = self._box, self._box.node
        loaded = sorted({card.model for card in box.report().models if card.state in LOADED_STATES})
        for card in box.cards:
            if model in (None, card.model) and box.gives_back(card.gpu):
                return ModelNotLoadedError(box.why_given_back(card.gpu), {"loadedModels": loaded})
        if not loaded:
            return NoModelLoadedError(f"The box {node!r} has no model loaded.")
        return ModelNotLoadedError(
            f"The box {node!r} does not serve {model!r} now. "
            f"Loaded: {shorten(', '.join(loaded), 1000)}.",
            {"loadedModels": loaded},
        )
