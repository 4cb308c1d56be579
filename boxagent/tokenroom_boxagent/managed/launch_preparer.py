"""Gets a pin ready to start: the check that it fits, its files, and its launch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.files import model_files, preview, sources
from tokenroom_boxagent.files.fingerprint import identify
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.managed.device_group import CardLayout, DeviceGroup
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_planner import EngineOptions, LaunchPlan, LaunchPlanner
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError


class LaunchPreparer:
    def __init__(self, box: Box, options: EngineOptions, layout: Callable[[], CardLayout]) -> None:
        self.options = options
        self._box = box
        self._layout = layout

    async def check_sources(self, pin: Pin) -> None:
        """Raises for a file that is not there, before an engine is fetched for it."""
        folder = self.options.model_folder
        for source in pin.sources:
            if isinstance(path := sources.parse(source, folder), Path):
                await run_in_thread(model_files.files_of, path, folder)

    async def prepare(
        self,
        pin: Pin,
        place: DeviceGroup,
        build: Build,
        progress: Progress,
        *,
        freed_bytes: int = 0,
        strict: bool = False,
    ) -> Launch:
        """Touches no card. `freed_bytes` is what the model being replaced will give back.

        On a GPU, a model that does not fit is refused unless its pin allows a spill. On the CPU,
        it is refused only if `strict`, because RAM that is short now may be free soon.
        """
        may_spill = self.options.allow_spill or pin.allow_spill is not False
        may_exceed = not strict if place.is_cpu else may_spill
        if not place.is_cpu and not place.labels:
            self._leave_gpu(pin, place, build, may_spill=may_spill)
        options, cpu_cards = self._box.options_for(pin.model, pin), self._layout().cpu_cards
        planner = LaunchPlanner(pin, options, self.options, build, place, cpu_cards, freed_bytes)
        folder = self.options.model_folder
        try:
            if not await run_in_thread(
                lambda: all(sources.on_disk(s, folder) for s in pin.sources)
            ):
                early = await run_with_progress(partial(self._preview, planner), progress)
                if early is not None and not may_exceed:
                    self._refuse_if_too_large(pin, early)
            files: list[ModelFiles] = [
                await run_with_progress(partial(sources.obtain, source, folder), progress)
                for source in pin.sources
            ]
            plan = await run_in_thread(planner.plan, files)
        except EngineFailure as failure:
            raise BadRequestError(f"{pin.model!r} cannot be loaded: {failure.message}.") from None
        if not may_exceed:
            self._refuse_if_too_large(pin, plan)
        launch = self._announce(pin, plan, may_spill=may_spill)
        pooling = launch.embedding.pooling if launch.embedding else None
        identity = await run_in_thread(identify, launch.model, pooling is not None, pooling)
        return replace(launch, identity=identity)

    def _preview(self, planner: LaunchPlanner, progress: Progress) -> LaunchPlan | None:
        with preview.previewed(planner.pin.sources, self.options.model_folder, progress) as files:
            return planner.plan(files) if files else None

    def _leave_gpu(self, pin: Pin, place: DeviceGroup, build: Build, *, may_spill: bool) -> None:
        why = f"The llama-server ({build.title}) cannot use {place.name}"
        fix = "`tokenroom engine` says why."
        if build.variant is None:
            fix = "Set TOKENROOM_LLAMA_SERVER to a build for it."
        if not may_spill:
            raise BadRequestError(
                f"{why}, so {pin.model!r} would run on the CPU. {fix} To use the CPU, load it "
                "with --gpu cpu or --allow-spill."
            )
        self._box.notify(NoticeKind.SPILL, pin.model, f"{why}, so all of it runs on the CPU. {fix}")

    def _refuse_if_too_large(self, pin: Pin, plan: LaunchPlan) -> None:
        if plan.fit is None or plan.fit.fits:
            return
        why, place = plan.fit.shortfall, plan.launch.place
        if plan.fit.spilled_share:
            experts = plan.shape.has_experts and plan.launch.tuning.experts_in_ram != "all"
            why += " --experts-in-ram all keeps its experts in RAM." if experts else ""
            why += " --allow-spill runs a part of it on the CPU, which is far slower."
        last = self._box.notices[-1] if self._box.notices else None
        if last is None or (last.model, last.kind) != (pin.model, NoticeKind.WILL_NOT_FIT):
            self._box.notify(NoticeKind.WILL_NOT_FIT, pin.model, why)  # a saved pin keeps trying
        raise BadRequestError(f"{pin.model!r} will not fit on card {place.gpu}. {why}")

    def _announce(self, pin: Pin, plan: LaunchPlan, *, may_spill: bool) -> Launch:
        """Tells the operator what the model gives up in order to run."""
        launch, fit = plan.launch, plan.fit
        if fit is not None and fit.spilled_share:
            share = f"About {max(fit.spilled_share, 0.01):.0%} of it runs on the CPU."
            self._box.notify(NoticeKind.SPILL, pin.model, f"{share} {fit.shortfall}")
            return replace(launch, spills=True)
        if fit is not None and not fit.fits:
            self._box.notify(NoticeKind.WILL_NOT_FIT, pin.model, fit.shortfall)
        elif plan.is_shrunk and not launch.on_gpu:
            why = f"Its full context of {plan.shape.trained_ctx} does not fit"
            self._box.notify(NoticeKind.WILL_NOT_FIT, pin.model, f"{why}, so it gets {launch.ctx}.")
        return replace(launch, spills=fit is None and may_spill and launch.on_gpu)
