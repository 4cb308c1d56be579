"""Asks llama-fit-params how much memory a launch would take. It reads only the files' headers."""

import re
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.builds import build
from tokenroom_boxagent.builds.failures import EngineFailure, FailureCause
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB

_ROW = re.compile(r"^(\S+) (\d+) (\d+) (\d+) *$", re.MULTILINE)
_ENGINE_SLOTS = 4
_TRIES_FOR_A_REASON = 3


@dataclass(frozen=True)
class Estimate:
    gpu_bytes: int = 0
    """Over all the GPUs of its place."""
    ram_bytes: int = 0

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.gpu_bytes + other.gpu_bytes, self.ram_bytes + other.ram_bytes)


def estimate(launch: Launch) -> Estimate | None:
    """None if this build cannot tell. Raises EngineFailure if it cannot load the model. Blocks."""
    try:
        total = _ask(launch, launch.model.parts[0])
    except SetupError:
        _raise_if_unloadable(launch)
        return None
    if launch.model.projector:  # the program does not take one
        total += _by_file_size(launch, [launch.model.projector])
    if launch.draft:
        try:
            total += _ask(launch, launch.draft.parts[0])
        except SetupError:  # some drafts are heads that cannot be loaded alone
            total += _by_file_size(launch, launch.draft.parts)
    return total


def weights_only(launch: Launch) -> Estimate:
    """The least that a launch takes, for builds that cannot tell."""
    return _by_file_size(launch, launch.paths)


def _raise_if_unloadable(launch: Launch) -> None:
    """Asks for a fit instead. A failed estimate mostly aborts before its log is written."""
    flags = ["--model", str(launch.model.parts[0]), "--verbosity", "1", *launch.memory_flags]
    for _ in range(_TRIES_FOR_A_REASON):
        try:
            build.run(launch.build.fit_program, flags, launch.variables)
        except EngineFailure as failure:
            if failure.cause is FailureCause.MODEL:
                raise
        except SetupError:
            return
        else:
            return


def _by_file_size(launch: Launch, paths: list[Path]) -> Estimate:
    size = sum(path.stat().st_size for path in paths)
    return Estimate(gpu_bytes=size) if launch.on_gpu else Estimate(ram_bytes=size)


def _ask(launch: Launch, model: Path) -> Estimate:
    # It cannot be told that the slots share one context. One slot gives the right compute
    # buffers, and all of them give the right state for sliding-window and recurrent layers.
    runs = [_rows(launch, model, slots) for slots in {1, launch.slots or _ENGINE_SLOTS}]
    total = Estimate()
    for device in runs[0]:
        columns = zip(*(rows[device] for rows in runs if device in rows), strict=True)
        size = sum(map(max, columns)) * MIB
        total += Estimate(gpu_bytes=size) if device in launch.place.labels else Estimate(0, size)
    return total


def _rows(launch: Launch, model: Path, slots: int) -> dict[str, list[int]]:
    """The MiB for weights, context and compute buffers, by device."""
    # It leaves out weights that the CPU would repack.
    flags = ["--fit-print", "on", "--no-repack", "--parallel", str(slots), *launch.memory_flags]
    printed, _ = build.run(
        launch.build.fit_program, ["--model", str(model), *flags], launch.variables
    )
    rows = {device: list(map(int, sizes)) for device, *sizes in _ROW.findall(printed)}
    if not rows:
        raise SetupError("llama-fit-params printed no estimate")
    return rows
