"""Answers the `fit` command: whether a model would fit each card, before it is downloaded."""

from collections.abc import Callable
from functools import partial

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.whisper import WhisperBuild
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.files import preview
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.managed.device_group import CardLayout, DeviceGroup
from tokenroom_boxagent.managed.launch_planner import EngineOptions, LaunchPlanner
from tokenroom_boxagent.managed.whisper_launch import fit_on_card
from tokenroom_boxagent.system.threads import Progress, run_with_progress
from tokenroom_protocol.commands import CardFit
from tokenroom_protocol.errors import BadRequestError

_CANNOT_TELL = "This llama-server cannot estimate memory. Run `tokenroom engine update`."


async def report_fit(
    pin: Pin,
    gpu: str | None,
    build: Build,
    layout: CardLayout,
    settings: EngineOptions,
    progress: Progress,
    freed_bytes: Callable[[DeviceGroup], int] = lambda _: 0,
) -> list[CardFit]:
    """Check the card or group `gpu`, or else every card, as a load would."""
    names = [gpu] if gpu else [device.id for device in layout.cards]
    planners = [
        LaunchPlanner(
            pin, pin.options, settings, build, group, layout.cpu_cards, freed_bytes(group)
        )
        for group in map(layout.named, names)
    ]

    def check_cards(progress: Progress) -> list[CardFit]:
        with preview.previewed(pin.sources, settings.model_folders, progress) as files:
            if files is None:
                raise BadRequestError(
                    "The starter model is made on the box, so it has no header to read yet."
                )
            progress("Asking the engine", 0, 0)
            return [_check_card(planner, files) for planner in planners]

    try:
        return await run_with_progress(check_cards, progress)
    except EngineFailure as failure:
        raise BadRequestError(f"It cannot be loaded: {failure.message}.") from None


def _check_card(planner: LaunchPlanner, files: list[ModelFiles]) -> CardFit:
    group = planner.group
    card = partial(CardFit, gpu=group.gpu, gpu_name=group.name)
    if not group.is_cpu and not group.labels:
        return card(fits=False, reason="The engine cannot use this card.")
    if isinstance(planner.build, WhisperBuild):
        return fit_on_card(planner, files[0])
    if (fit := planner.plan(files, find_largest=True).fit) is None:
        return card(reason=_CANNOT_TELL)
    memory = fit.budget.ram if group.is_cpu else fit.budget.gpu
    needed = fit.estimate.ram_bytes if group.is_cpu else fit.estimate.gpu_bytes
    card = partial(card, ctx=fit.ctx, needed_bytes=needed)
    if memory is None:
        return card(reason="The card does not report its memory.")
    card = partial(card, largest_ctx=fit.largest_ctx, free_bytes=memory.free_bytes)
    return card(fits=fit.fits, reason="" if fit.fits else fit.shortfall)
