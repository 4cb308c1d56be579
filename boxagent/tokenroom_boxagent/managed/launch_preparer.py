"""Prepares a model's launch: it downloads the files, and refuses a model that does not fit."""

from dataclasses import replace
from functools import partial

from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.files import preview, sources
from tokenroom_boxagent.files.fingerprint import identify
from tokenroom_boxagent.managed.fit import WillNotFitError
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_planner import LaunchPlan, LaunchPlanner
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError


async def prepare_launch(
    box: Box, planner: LaunchPlanner, progress: Progress, *, must_fit_ram: bool = False
) -> Launch:
    """Return the launch for the planner's pin, without touching its card.

    On a GPU, a model that does not fit is refused unless its pin allows a spill. On the CPU, it is
    refused only with `must_fit_ram`, because RAM that is short now may be free soon.
    """
    pin, group, folders = planner.pin, planner.group, planner.settings.model_folders
    must_fit = must_fit_ram if group.is_cpu else not planner.may_spill
    if not group.is_cpu and not group.labels:
        _spill_to_cpu(box, planner)
    try:
        if not await run_in_thread(lambda: all(sources.on_disk(s, folders) for s in pin.sources)):
            early = await run_with_progress(partial(_plan_before_download, planner), progress)
            if early is not None and must_fit:
                _refuse_if_too_large(box, pin.model, early)
        files = [
            await run_with_progress(partial(sources.obtain, source, folders), progress)
            for source in pin.sources
        ]
        plan = await run_in_thread(planner.plan, files)
    except EngineFailure as failure:
        raise BadRequestError(f"{pin.model!r} cannot be loaded: {failure.message}.") from None
    if must_fit:
        _refuse_if_too_large(box, pin.model, plan)
    _notify_of_limits(box, pin.model, plan)
    return await complete_launch(planner, plan)


async def complete_launch(planner: LaunchPlanner, plan: LaunchPlan) -> Launch:
    """Return a plan's launch, with what its files say about the model."""
    launch = plan.launch
    spills = bool(plan.fit.spilled_share) if plan.fit else planner.may_spill and launch.on_gpu
    pooling = launch.embedding.pooling if launch.embedding else None
    identity = await run_in_thread(identify, launch.model, pooling is not None, pooling)
    stats = await run_in_thread(lambda: [path.stat() for path in launch.model.paths])
    size, modified = sum(s.st_size for s in stats), max(int(stats[0].st_mtime), 0)
    return replace(launch, spills=spills, identity=identity, file_stats=(size, modified))


def _plan_before_download(planner: LaunchPlanner, progress: Progress) -> LaunchPlan | None:
    with preview.previewed(planner.pin.sources, planner.settings.model_folders, progress) as files:
        return planner.plan(files) if files else None


def _spill_to_cpu(box: Box, planner: LaunchPlanner) -> None:
    """Warn that the build cannot use the chosen GPU, or raise if the model may not spill."""
    model = planner.pin.model
    why = f"The llama-server ({planner.build.title}) cannot use {planner.group.name}"
    fix = "`tokenroom engine` says why."
    if planner.build.is_own:
        fix = "Set TOKENROOM_LLAMA_SERVER to a build for it."
    if not planner.may_spill:
        raise BadRequestError(
            f"{why}, so {model!r} would run on the CPU. {fix} To use the CPU, load it "
            "with --gpu cpu or --allow-spill."
        )
    box.notify(NoticeKind.SPILL, model, f"{why}, so all of it runs on the CPU. {fix}")


def _refuse_if_too_large(box: Box, model: str, plan: LaunchPlan) -> None:
    if plan.fit is None or plan.fit.fits:
        return
    why = plan.fit.shortfall
    if plan.fit.spilled_share:
        experts = plan.shape.has_experts and plan.launch.tuning.experts_in_ram != "all"
        why += " --experts-in-ram all keeps its experts in RAM." if experts else ""
        why += " --allow-spill runs a part of it on the CPU, which is far slower."
    last = box.notices[-1] if box.notices else None
    if last is None or (last.model, last.kind) != (model, NoticeKind.WILL_NOT_FIT):
        box.notify(NoticeKind.WILL_NOT_FIT, model, why)  # only once, as a saved pin keeps trying
    raise WillNotFitError(f"{model!r} will not fit on card {plan.launch.group.gpu}. {why}")


def _notify_of_limits(box: Box, model: str, plan: LaunchPlan) -> None:
    """Tell the operator what the model gives up in order to run."""
    if (fit := plan.fit) and fit.spilled_share:
        share = f"About {max(fit.spilled_share, 0.01):.0%} of it runs on the CPU."
        box.notify(NoticeKind.SPILL, model, f"{share} {fit.shortfall}")
    elif fit and not fit.fits:
        box.notify(NoticeKind.WILL_NOT_FIT, model, fit.shortfall)
    elif plan.is_shrunk and not plan.launch.on_gpu:
        why = f"Its full context of {plan.shape.trained_ctx} does not fit"
        box.notify(NoticeKind.WILL_NOT_FIT, model, f"{why}, so it gets {plan.launch.ctx}.")
