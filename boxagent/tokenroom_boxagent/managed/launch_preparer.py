"""Prepares a model's launch: it downloads the files, and refuses a model that does not fit."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.files import model_files, preview, sources
from tokenroom_boxagent.files.fingerprint import identify
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_planner import EngineOptions, LaunchPlan, LaunchPlanner
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError


@dataclass
class LaunchPreparer:
    box: Box
    options: EngineOptions
    assignment: CardAssignment

    async def check_sources(self, pin: Pin) -> None:
        """Raise if a local file is missing, so that no build is fetched in vain."""
        folder = self.options.model_folder
        for source in pin.sources:
            if isinstance(path := sources.parse(source, folder), Path):
                await run_in_thread(model_files.files_of, path, folder)

    async def prepare(
        self,
        pin: Pin,
        group: DeviceGroup,
        build: Build,
        progress: Progress,
        *,
        freed_bytes: int = 0,
        must_fit_ram: bool = False,
    ) -> Launch:
        """Return the launch for a pin, without touching its card.

        `freed_bytes` is what the model being replaced will give back. On a GPU, a model that does
        not fit is refused unless its pin allows a spill. On the CPU, it is refused only with
        `must_fit_ram`, because RAM that is short now may be free soon.
        """
        may_spill = self.options.allow_spill or pin.allow_spill is not False
        may_exceed = not must_fit_ram if group.is_cpu else may_spill
        if not group.is_cpu and not group.labels:
            self._spill_to_cpu(pin, group, build, may_spill=may_spill)
        options, cpu_cards = self.box.options_for(pin.model, pin), self.assignment.layout.cpu_cards
        planner = LaunchPlanner(pin, options, self.options, build, group, cpu_cards, freed_bytes)
        folder = self.options.model_folder
        try:
            if not await run_in_thread(
                lambda: all(sources.on_disk(s, folder) for s in pin.sources)
            ):
                early = await run_with_progress(partial(self._preview, planner), progress)
                if early is not None and not may_exceed:
                    self._refuse_if_too_large(pin, early)
            files = [
                await run_with_progress(partial(sources.obtain, source, folder), progress)
                for source in pin.sources
            ]
            plan = await run_in_thread(planner.plan, files)
        except EngineFailure as failure:
            raise BadRequestError(f"{pin.model!r} cannot be loaded: {failure.message}.") from None
        if not may_exceed:
            self._refuse_if_too_large(pin, plan)
        launch = self._notify_of_limits(pin, plan, may_spill=may_spill)
        pooling = launch.embedding.pooling if launch.embedding else None
        identity = await run_in_thread(identify, launch.model, pooling is not None, pooling)
        return replace(launch, identity=identity)

    def _preview(self, planner: LaunchPlanner, progress: Progress) -> LaunchPlan | None:
        with preview.previewed(planner.pin.sources, self.options.model_folder, progress) as files:
            return planner.plan(files) if files else None

    def _spill_to_cpu(self, pin: Pin, group: DeviceGroup, build: Build, *, may_spill: bool) -> None:
        why = f"The llama-server ({build.title}) cannot use {group.name}"
        fix = "`tokenroom engine` says why."
        if build.is_own:
            fix = "Set TOKENROOM_LLAMA_SERVER to a build for it."
        if not may_spill:
            raise BadRequestError(
                f"{why}, so {pin.model!r} would run on the CPU. {fix} To use the CPU, load it "
                "with --gpu cpu or --allow-spill."
            )
        self.box.notify(NoticeKind.SPILL, pin.model, f"{why}, so all of it runs on the CPU. {fix}")

    def _refuse_if_too_large(self, pin: Pin, plan: LaunchPlan) -> None:
        if plan.fit is None or plan.fit.fits:
            return
        why, group = plan.fit.shortfall, plan.launch.group
        if plan.fit.spilled_share:
            experts = plan.shape.has_experts and plan.launch.tuning.experts_in_ram != "all"
            why += " --experts-in-ram all keeps its experts in RAM." if experts else ""
            why += " --allow-spill runs a part of it on the CPU, which is far slower."
        last = self.box.notices[-1] if self.box.notices else None
        if last is None or (last.model, last.kind) != (pin.model, NoticeKind.WILL_NOT_FIT):
            self.box.notify(NoticeKind.WILL_NOT_FIT, pin.model, why)  # a saved pin keeps trying
        raise BadRequestError(f"{pin.model!r} will not fit on card {group.gpu}. {why}")

    def _notify_of_limits(self, pin: Pin, plan: LaunchPlan, *, may_spill: bool) -> Launch:
        """Tell the operator what the model gives up in order to run, and return its launch."""
        launch, fit = plan.launch, plan.fit
        if fit is not None and fit.spilled_share:
            share = f"About {max(fit.spilled_share, 0.01):.0%} of it runs on the CPU."
            self.box.notify(NoticeKind.SPILL, pin.model, f"{share} {fit.shortfall}")
            return replace(launch, spills=True)
        if fit is not None and not fit.fits:
            self.box.notify(NoticeKind.WILL_NOT_FIT, pin.model, fit.shortfall)
        elif plan.is_shrunk and not launch.on_gpu:
            why = f"Its full context of {plan.shape.trained_ctx} does not fit"
            self.box.notify(NoticeKind.WILL_NOT_FIT, pin.model, f"{why}, so it gets {launch.ctx}.")
        return replace(launch, spills=fit is None and may_spill and launch.on_gpu)
