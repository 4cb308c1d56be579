"""Asks llama-fit-params how much memory a launch would take. It reads only the files' headers."""

import re
from pathlib import Path

from tokenroom_boxagent.builds import build
from tokenroom_boxagent.builds.failures import EngineFailure, FailureCause
from tokenroom_boxagent.managed.fit import Estimate
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB

_ROW = re.compile(r"^(\S+) (\d+) (\d+) (\d+) *$", re.MULTILINE)
_ENGINE_SLOTS = 4
_TRIES_FOR_A_REASON = 3


class NoEstimateError(Exception):
    """This build cannot estimate memory."""


def estimate(launch: Launch) -> Estimate:
    """Ask the build for an estimate. Raise EngineFailure if it cannot load the model. Blocks."""
    try:
        total = _estimate_file(launch, launch.model.parts[0])
    except SetupError:
        _raise_if_unloadable(launch)
        raise NoEstimateError from None
    if launch.model.projector:  # llama-fit-params has no flag for it
        total += by_file_size(launch, [launch.model.projector])
    if launch.draft:
        try:
            total += _estimate_file(launch, launch.draft.parts[0])
        except SetupError:  # some drafts are heads that cannot be loaded alone
            total += by_file_size(launch, launch.draft.parts)
    return total


def _raise_if_unloadable(launch: Launch) -> None:
    """Raise if the model is at fault. A failed estimate rarely logs why, but a plain run does."""
    flags = ["--model", str(launch.model.parts[0]), "--verbosity", "1", *launch.memory_flags]
    for _ in range(_TRIES_FOR_A_REASON):
        try:
            build.run(launch.build.fit_program, flags, launch.variables)
            return
        except EngineFailure as failure:
            if failure.cause is FailureCause.MODEL:
                raise
        except SetupError:
            return


def by_file_size(launch: Launch, paths: list[Path]) -> Estimate:
    size = sum(path.stat().st_size for path in paths)
    return Estimate(gpu_bytes=size) if launch.on_gpu else Estimate(ram_bytes=size)


def _estimate_file(launch: Launch, model: Path) -> Estimate:
    # It cannot be told that the slots share one context. One slot gives the right compute
    # buffers, and all of them give the right state for sliding-window and recurrent layers.
    runs = [_run_fit_params(launch, model, slots) for slots in {1, launch.slots or _ENGINE_SLOTS}]
    total = Estimate()
    for device in runs[0]:
        columns = zip(*(rows[device] for rows in runs if device in rows), strict=True)
        size = sum(map(max, columns)) * MIB
        total += Estimate(gpu_bytes=size) if device in launch.group.labels else Estimate(0, size)
    return total


def _run_fit_params(launch: Launch, model: Path, slots: int) -> dict[str, list[int]]:
    """Return the MiB for weights, context and compute buffers, by device."""
    # Without --no-repack, it would leave out the weights that the CPU repacks.
    flags = ["--model", str(model), "--fit-print", "on", "--no-repack", "--parallel", str(slots)]
    printed, _ = build.run(launch.build.fit_program, flags + launch.memory_flags, launch.variables)
    rows = {device: list(map(int, sizes)) for device, *sizes in _ROW.findall(printed)}
    if not rows:
        raise SetupError("llama-fit-params printed no estimate")
    return rows
