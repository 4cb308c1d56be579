"""Works out how a model would run on a card: its settings, its context, and whether it fits."""

import functools
import os
from dataclasses import dataclass, replace

import psutil

from tokenroom_boxagent.builds.build import Build, list_devices, mixes_speculation
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.files import gguf_header
from tokenroom_boxagent.files.gguf_header import ModelShape
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.managed import fit
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.embedding import EmbeddingSetup
from tokenroom_boxagent.managed.estimate import NoEstimateError, by_file_size, estimate
from tokenroom_boxagent.managed.fit import Budget, Estimate, Fit, FreeMemory
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.options import ModelOptions, Tuning

_SPARE_GPU_MIB = 1024  # as the engine's own --fit-target; its estimate leaves out scratch memory
SPARE_RAM_BYTES = 256 * MIB


@dataclass(frozen=True)
class EngineOptions:
    """The box's own settings for the engines that it starts. A pin's values come first."""

    model_folders: ModelFolders
    ctx: int | None = None
    slots: int | None = None
    threads: int | None = None
    cpu_cards: int | None = None
    allow_spill: bool = False


@dataclass(frozen=True)
class LaunchPlan:
    launch: Launch
    shape: ModelShape
    fit: Fit | None
    """None if the build cannot estimate its memory."""
    is_shrunk: bool = False
    """Whether it gets less than its trained context, although nobody asked for that."""


@dataclass(frozen=True)
class LaunchPlanner:
    """Plans one pin on one device group. Its methods block."""

    pin: Pin
    options: ModelOptions
    settings: EngineOptions
    build: Build
    group: DeviceGroup
    cpu_cards: int
    freed_bytes: int = 0
    """What the models that it replaces will give back."""
    taken_bytes: int = 0
    """What must be left for other models on the card, whatever the card reports as free."""

    @property
    def may_spill(self) -> bool:
        return self.settings.allow_spill or self.pin.allow_spill is not False

    def plan(self, files: list[ModelFiles], *, find_largest: bool = False) -> LaunchPlan:
        """Plan the launch. `find_largest` also looks for a context above the wanted one."""
        shape = _check_files(files)
        launch = self._launch(files, shape)

        @functools.cache
        def measure(ctx: int) -> Estimate:
            return estimate(replace(launch, ctx=ctx))

        budget = self._budget(launch)
        try:
            verdict = fit.choose_ctx(measure, budget, launch.ctx, shape.trained_ctx)
            if find_largest and verdict.largest_ctx < shape.trained_ctx and not launch.embedding:
                largest = fit.largest_ctx(measure, budget, shape.trained_ctx)
                verdict = replace(verdict, largest_ctx=largest)
        except NoEstimateError:
            return _plan_by_guess(launch, shape, budget)
        taken = verdict.estimate.gpu_bytes if launch.on_gpu else verdict.estimate.ram_bytes
        # CPU cards that start together all see the same free RAM.
        together = Estimate(ram_bytes=taken * max(self.cpu_cards, 1))
        fits_ram = not launch.on_gpu and budget.excess(together) <= 0
        is_shrunk = launch.ctx is None and verdict.ctx < shape.trained_ctx
        launch = replace(launch, ctx=verdict.ctx, memory_bytes=taken, fits_ram=fits_ram)
        return LaunchPlan(launch, shape, verdict, is_shrunk)

    def _launch(self, files: list[ModelFiles], shape: ModelShape) -> Launch:
        pin, tuning = self.pin, self.options.tuning
        check_tuning(pin, tuning, shape)
        ctx = pin.ctx or self.settings.ctx or _engine_variable("LLAMA_ARG_CTX_SIZE")
        embedding = EmbeddingSetup.plan(pin, self.options, shape, ctx)
        threads = tuning.threads or self.settings.threads or self.thread_share()
        speculates = tuning.ngram is not False and not embedding
        if speculates and not mixes_speculation(self.build.program):
            if tuning.ngram:
                raise BadRequestError(
                    "This llama-server is too old for --ngram. Run `tokenroom engine update`."
                )
            speculates = False
        return Launch(
            self.build,
            self.group,
            model=files[0],
            draft=files[1] if pin.draft else None,
            ctx=embedding.ctx if embedding else ctx,
            slots=pin.slots or self.settings.slots,
            tuning=tuning.model_copy(update={"threads": threads}),
            embedding=embedding,
            speculates=speculates,
        )

    def thread_share(self) -> int | None:
        """Divide the cores among the CPU cards. Engines that each take all of them crawl."""
        if not self.group.is_cpu or self.cpu_cards <= 1:
            return None
        return max((psutil.cpu_count(logical=False) or 1) // self.cpu_cards, 1)

    def _budget(self, launch: Launch) -> Budget:
        memory = psutil.virtual_memory()
        if not launch.on_gpu:
            free = min(memory.available + self.freed_bytes, memory.total - self.taken_bytes)
            return Budget(ram=FreeMemory(free, SPARE_RAM_BYTES))
        has_experts_in_ram = launch.tuning.experts_in_ram
        ram = FreeMemory(memory.available, SPARE_RAM_BYTES) if has_experts_in_ram else None
        try:
            listed, _ = list_devices(self.build.program, self.group.visible)
        except SetupError:  # the start will say what is wrong
            listed = []
        own = [device for device in listed if device.label in self.group.labels]
        if len(own) < len(self.group.labels) or not all(device.memory_total for device in own):
            return Budget(ram=ram)
        free = sum(device.memory_free for device in own) + self.freed_bytes
        total = sum(device.memory_total for device in own) - self.taken_bytes
        return Budget(FreeMemory(max(min(free, total), 0), spare_gpu_bytes() * len(own)), ram)


def check_tuning(pin: Pin, tuning: Tuning, shape: ModelShape) -> None:
    """Refuse the options that make no sense for this model."""
    if tuning.experts_in_ram and not shape.has_experts:
        raise BadRequestError(f"{pin.model!r} has no experts. Drop --experts-in-ram.")
    if tuning.draft_tokens and not pin.draft:
        raise BadRequestError("--draft-tokens needs a draft model. Give one with --draft.")


def spare_gpu_bytes() -> int:
    """Return how much of each GPU's memory stays free."""
    return (_engine_variable("LLAMA_ARG_FIT_TARGET") or _SPARE_GPU_MIB) * MIB


def _plan_by_guess(launch: Launch, shape: ModelShape, budget: Budget) -> LaunchPlan:
    """Plan without an estimate, and refuse nothing. On a GPU, the engine fits its own context."""
    weights = by_file_size(launch, launch.paths)
    launch = replace(launch, memory_bytes=weights.gpu_bytes + weights.ram_bytes)
    if launch.on_gpu or launch.ctx:
        return LaunchPlan(launch, shape, None)

    def guess(ctx: int) -> Estimate:
        return weights + Estimate(ram_bytes=ctx * shape.kv_bytes_per_token)

    ctx = fit.choose_ctx(guess, budget, None, shape.trained_ctx).ctx
    is_shrunk = ctx < shape.trained_ctx
    return LaunchPlan(replace(launch, ctx=ctx if is_shrunk else None), shape, None, is_shrunk)


def _engine_variable(name: str) -> int | None:
    """Return a number that the user has set in one of llama-server's own variables."""
    value = os.environ.get(name, "").strip()
    return int(value) or None if value.isdecimal() else None


def _check_files(models: list[ModelFiles]) -> ModelShape:
    """Check that every file is whole, and return the shape of the first model."""
    shapes = [gguf_header.read_shape(files.parts[0]) for files in models]
    for path in (path for files in models for path in files.paths[1:]):
        gguf_header.read_fields(path)
    return shapes[0]
