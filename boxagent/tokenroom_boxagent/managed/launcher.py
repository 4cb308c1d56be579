"""Gets a pin ready to start: its files, the program, and the checks that precede a load."""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tokenroom_boxagent.box import Box
from tokenroom_boxagent.files import header, llama_server, sources
from tokenroom_boxagent.files.local import ModelFiles
from tokenroom_boxagent.files.work import Progress, in_thread
from tokenroom_boxagent.hardware.survey import Sensors, free_memory
from tokenroom_boxagent.managed import llama, process
from tokenroom_boxagent.managed.embedding import Embedding
from tokenroom_boxagent.managed.fit import Demand
from tokenroom_boxagent.managed.llama import Launch
from tokenroom_boxagent.managed.places import Place, key_of
from tokenroom_boxagent.pins import Pin
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError

_LIST_DEVICES_S = 60


@dataclass(frozen=True)
class EngineOptions:
    """The box's own settings for the engines that it starts. A pin's values come first."""

    cache: Path
    model_folder: Path
    program: Path | None = None
    ctx: int | None = None
    slots: int | None = None
    threads: int | None = None
    cpu_cards: int | None = None


class Launcher:
    def __init__(self, box: Box, sensors: Sensors, options: EngineOptions) -> None:
        self.options = options
        self._box = box
        self._sensors = sensors

    async def prepare(
        self, pin: Pin, place: Place, progress: Progress, *, freed: int = 0, strict: bool = False
    ) -> Launch:
        """Touches no card. `freed` is what the model being replaced will give back.

        If the model would not run wholly on the card, `strict` refuses; otherwise it is a notice.
        """
        program, files = await self._fetch(pin, progress)
        shape, demand = await in_thread(lambda _: _examine(files), progress)
        ctx = pin.ctx or self.options.ctx
        if embedding := Embedding.plan(pin, self._box.options_for(pin.model, pin), shape, ctx):
            ctx = embedding.ctx
        free = await self._free_memory(place, freed)

        def object_to(kind: NoticeKind, why: str) -> None:
            if strict:
                self._box.notify(NoticeKind.WILL_NOT_FIT, pin.model, why)
                raise BadRequestError(f"{pin.model!r} will not fit on card {place.gpu}. {why}")
            self._box.notify(kind, pin.model, why)

        if why := demand.shortfall(ctx, free):
            object_to(NoticeKind.WILL_NOT_FIT if place.kind == "cpu" else NoticeKind.SPILL, why)
        # llama-server shrinks an unset context to fit a GPU, but not to fit the RAM.
        if not ctx and place.kind == "cpu" and demand.shortfall(demand.trained_ctx, free):
            ctx = max(demand.largest_ctx(free or 0) // 2, 512)
            why = f"Its full context of {demand.trained_ctx} does not fit, so it gets {ctx}."
            self._box.notify(NoticeKind.WILL_NOT_FIT, pin.model, why)
        devices = await self._engine_devices(program, place)
        if place.kind != "cpu" and not devices:
            why = f"{program} cannot use {place.name}, so the model would run on the CPU."
            fix = "Set TOKENROOM_LLAMA_SERVER to a build for it."
            if program.is_relative_to(self.options.cache):
                fix += f" If the driver is new, delete {program.parents[1]} to get one fetched."
            object_to(NoticeKind.SPILL, f"{why} {fix}")
        return Launch(
            program,
            model=files[0],
            draft=files[1] if pin.draft else None,
            devices=tuple(devices),
            visible=place.environment(),
            ctx=ctx,
            slots=pin.slots or self.options.slots,
            threads=self.options.threads or self._thread_share(place),
            demand=demand,
            embedding=embedding,
        )

    async def _fetch(self, pin: Pin, progress: Progress) -> tuple[Path, list[ModelFiles]]:
        options = self.options
        program = asyncio.create_task(
            in_thread(partial(llama_server.obtain, options.program, options.cache), progress)
        )
        try:
            files = [
                await in_thread(partial(sources.obtain, source, options.model_folder), progress)
                for source in pin.sources
            ]
            return await program, files
        finally:
            program.cancel()
            await asyncio.gather(program, return_exceptions=True)

    async def _free_memory(self, place: Place, freed: int) -> int | None:
        hardware = await self._sensors.read(fresh=True)
        devices = [gpu for gpu in hardware.gpus if key_of(gpu) in place.keys]
        devices = [hardware.cpu] if place.kind == "cpu" else devices
        free = free_memory(devices) if devices else None
        total = sum(device.memory_total or 0 for device in devices)
        return None if free is None else min(free + freed, total)

    async def _engine_devices(self, program: Path, place: Place) -> list[str]:
        if place.kind == "cpu":
            return []
        environment = llama.environment(place.environment())
        async with process.running([str(program), "--list-devices"], environment, 1) as child:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LIST_DEVICES_S):
                    await child.exited.wait()
        return place.engine_devices("\n".join(child.last_lines), self._sensors.latest.gpus)

    def _thread_share(self, place: Place) -> int | None:
        """Engines that each take every core slow one another to a crawl."""
        cards = self.options.cpu_cards or 1
        if place.kind != "cpu" or cards == 1:
            return None
        return max((psutil.cpu_count(logical=False) or 1) // cards, 1)


def _examine(models: list[ModelFiles]) -> tuple[header.ModelShape, Demand]:
    shapes = [header.read_shape(files.parts[0]) for files in models]
    for path in (path for files in models for path in files.paths[1:]):
        header.read_fields(path)
    return shapes[0], Demand(
        weight_bytes=sum(path.stat().st_size for files in models for path in files.paths),
        kv_bytes_per_token=sum(shape.kv_bytes_per_token for shape in shapes),
        trained_ctx=shapes[0].trained_ctx,
    )
