"""The box as a `Backend`: the entry point for requests from the room and over HTTP."""

import importlib

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.serving.admission import Admission
from tokenroom_boxagent.serving.run import Run, Serve
from tokenroom_protocol import cards
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.library import KeepLoaded
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work
from tokenroom_protocol.work.kinds import KINDS

# Importing them all now makes a kind without a module fail at the start, not in a request.
_SERVE: dict[str, Serve] = {
    kind.name: importlib.import_module(f"{__package__}.{kind.name}").serve for kind in KINDS
}


class BoxBackend:
    def __init__(self, box: Box) -> None:
        self.box = box
        self.admission = Admission(box)

    async def models(self) -> list[ModelInfo]:
        return cards.list_models([self.box.report()])

    async def keep_loaded(self, wish: KeepLoaded) -> list[ModelInfo]:
        return await self.models()  # only a bridge loads on demand

    async def run(self, work: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
        return await self.execute(Run(work, self.box, on_delta=on_delta))

    async def execute(self, run: Run[AnyResult]) -> AnyResult:
        return await run.execute(self.admission, _SERVE[run.kind.name])
