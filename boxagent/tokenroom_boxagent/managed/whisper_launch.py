"""Works out how whisper-server would run a speech model on a card, and whether that fits."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import psutil

from tokenroom_boxagent.builds import build, whisper
from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import Engine
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.whispercpp import WhisperServer
from tokenroom_boxagent.files import preview, sources, whisper_header
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.whisper_header import WhisperShape
from tokenroom_boxagent.managed.fit import WillNotFitError
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_planner import EngineOptions, LaunchPlanner
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.commands import CardFit, NoticeKind
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.identity import LABEL_CHARS, ModelIdentity
from tokenroom_protocol.limits import KIB, MIB, Limits
from tokenroom_protocol.options import Tuning
from tokenroom_protocol.text import shorten

_OPTIONS = ("threads", "flash_attention")
# whisper.cpp cannot estimate its buffers. These give 0.24 GB for tiny, and 1 GB for large.
_BUFFER_BYTES, _BUFFER_BYTES_PER_WIDTH_AND_LAYER = 200 * MIB, 20 * KIB
_SPARE_BYTES = 256 * MIB


@dataclass(frozen=True)
class WhisperLaunch(Launch):
    """whisper-server has no API key, so its routes lie under a path that nobody can guess.

    Otherwise any web page could have it load another file, through its route /load.
    """

    translates: bool = True
    program_name: ClassVar[str] = whisper.PROGRAM
    has_other_builds: ClassVar[bool] = False

    def command(self, port: int, api_key: str = "") -> list[str]:
        command = [str(self.build.program), "--model", str(self.model.parts[0])]
        command += ["--host", "127.0.0.1", "--port", str(port), "--request-path", f"/{api_key}"]
        command += ["--public", os.devnull]  # or it serves files from the working folder
        if self.tuning.threads:
            command += ["--threads", str(self.tuning.threads)]
        if self.tuning.flash_attention is not None:
            command += ["--flash-attn" if self.tuning.flash_attention else "--no-flash-attn"]
        if not self.on_gpu:
            return [*command, "--no-gpu"]
        number = re.sub(r"\D", "", self.group.labels[0])
        return command if number == "0" else [*command, "--device", number]  # 1.8 lacks the flag

    def environment(self, api_key: str) -> dict[str, str]:
        return build.environment(self.group.visible)

    def endpoint(self, port: int, api_key: str, limits: Limits) -> Endpoint:
        return Endpoint(f"http://127.0.0.1:{port}/{api_key}", None, limits)

    def adapter(self, endpoint: Endpoint) -> Engine:
        return WhisperServer(endpoint, translates=self.translates)


async def is_speech_model(pin: Pin, settings: EngineOptions, progress: Progress) -> bool:
    find_out = partial(preview.is_whisper, pin.source, settings.model_folders)
    return await run_with_progress(find_out, progress)


async def build_for(
    pin: Pin, builds: BuildSelector, settings: EngineOptions, progress: Progress
) -> Build:
    """Return the engine that a pin's model needs. Only that one is downloaded."""
    if not await is_speech_model(pin, settings, progress):
        return await builds.choose(progress)
    refuse_other_options(pin, pin.options.to_payload())
    return await builds.whisper.choose(progress)


async def prepare_whisper(
    box: Box, planner: LaunchPlanner, progress: Progress, *, must_fit_ram: bool = False
) -> Launch:
    """Like `prepare_launch`. A speech model cannot be split, so on a GPU it must fit."""
    pin, group, folders = planner.pin, planner.group, planner.settings.model_folders
    refuse_other_options(pin, planner.options.to_payload())
    if len(group.devices) > 1:
        raise BadRequestError(f"{pin.model!r} is a speech model, which takes one card. Name one.")
    if not group.is_cpu and not group.labels:
        why = f"{planner.build.title} cannot use {group.name}"
        fix = "Set TOKENROOM_WHISPER_SERVER to a build for it"
        if not planner.may_spill:
            raise BadRequestError(f"{why}. {fix}, or load {pin.model!r} with --gpu cpu.")
        box.notify(NoticeKind.SPILL, pin.model, f"{why}, so all of it runs on the CPU. {fix}.")

    def check_fit(progress: Progress) -> CardFit | None:
        with preview.previewed(pin.sources, folders, progress) as files:
            return fit_on_card(planner, files[0]) if files else None

    fit = await run_with_progress(check_fit, progress)
    if fit and fit.fits is False:
        if group.labels or must_fit_ram:
            raise WillNotFitError(f"{pin.model!r} will not fit on card {group.gpu}. {fit.reason}")
        box.notify(NoticeKind.WILL_NOT_FIT, pin.model, fit.reason)
    files = await run_with_progress(partial(sources.obtain, pin.source, folders), progress)
    return await run_in_thread(_launch, planner, files)


def fit_on_card(planner: LaunchPlanner, files: ModelFiles) -> CardFit:
    """Say whether a speech model fits the planner's card. It blocks."""
    group, needed = planner.group, _memory_bytes(files)
    free = group.devices[0].memory_free if group.labels else psutil.virtual_memory().available
    fit = CardFit(gpu=group.gpu, gpu_name=group.name, needed_bytes=needed)
    if free is None:
        return fit.model_copy(update={"reason": "The card does not report its memory."})
    free += planner.freed_bytes
    fits = needed + _SPARE_BYTES <= free
    shortfall = (
        f"It needs about {needed / 1e9:.1f} GB and {_SPARE_BYTES / 1e9:.1f} GB to spare, but "
        f"{free / 1e9:.1f} GB are free. Choose a smaller model or quant."
    )
    reason = "" if fits else shortfall
    return fit.model_copy(update={"fits": fits, "free_bytes": free, "reason": reason})


def _launch(planner: LaunchPlanner, files: ModelFiles) -> WhisperLaunch:
    path, shape = files.parts[0], _shape(files)
    whisper_header.check_whole(path, shape)
    threads = planner.options.threads or planner.settings.threads or planner.thread_share()
    identity = ModelIdentity(
        label=shorten(path.name, LABEL_CHARS),
        architecture="whisper",
        layers=shape.encoder_layers + shape.decoder_layers,
        width=shape.width,
        heads=shape.heads,
    )
    return WhisperLaunch(
        planner.build,
        planner.group,
        replace(files, projector=None),
        tuning=Tuning(threads=threads, flash_attention=planner.options.flash_attention),
        memory_bytes=_memory_bytes(files),
        identity=identity,
        file_stats=(path.stat().st_size, max(int(path.stat().st_mtime), 0)),
        translates=shape.translates,
    )


def _shape(files: ModelFiles) -> WhisperShape:
    if (shape := whisper_header.shape_of(files.parts[0])) is None:
        raise SetupError(f"{files.parts[0].name} is not a model for whisper.cpp.")
    return shape


def _memory_bytes(files: ModelFiles) -> int:
    shape = _shape(files)
    buffers = shape.width * shape.encoder_layers * _BUFFER_BYTES_PER_WIDTH_AND_LAYER
    return files.parts[0].stat().st_size + _BUFFER_BYTES + buffers


def refuse_other_options(pin: Pin, options: dict[str, object]) -> None:
    names = [name for name in ("ctx", "slots", "draft") if getattr(pin, name)]
    if names := names + [name for name in options if name not in _OPTIONS]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        raise BadRequestError(
            f"{pin.model!r} is a speech model, which takes only --threads and --flash-attention. "
            f"Drop {flags}."
        )
