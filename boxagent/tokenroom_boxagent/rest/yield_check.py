"""Finds the GPUs whose use a box can watch, or says why it cannot yield on this machine."""

import asyncio
from collections.abc import Sequence

from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.hardware.amd_meter import amd_meters
from tokenroom_boxagent.hardware.gpu_meter import GpuMeter
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_boxagent.hardware.nvidia_meter import NvidiaMeter
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common import lan
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits


def refusal(why: str) -> SetupError:
    return SetupError(
        f"--yield-gpu cannot work here: {why}. "
        "Drop it, and free the GPU with `tokenroom pause` when you need it."
    )


async def find_meters(
    hardware: Hardware, attached: Sequence[EngineSpec], limits: Limits
) -> list[GpuMeter]:
    """Return a meter for each GPU that has readings. Raise if yielding cannot work."""
    try:
        async with asyncio.timeout(limits.list_timeout_s):
            return await run_in_thread(_find_meters, hardware, attached)
    except TimeoutError:
        late = f"in time (limit list_timeout_s: {limits.list_timeout_s:g})"
        raise refusal(f"the GPU's driver or a name lookup did not answer {late}") from None


def _find_meters(hardware: Hardware, attached: Sequence[EngineSpec]) -> list[GpuMeter]:
    if hardware.machine.system == "Darwin":
        raise refusal("the box has no readings of other programs' use of a Mac's GPU")
    for spec in attached:
        if lan.is_this_machine(spec.host):
            raise refusal(f"the work of the engine at {spec.url} cannot be told from a game's")
    meters: list[GpuMeter] = [NvidiaMeter(gpu) for gpu in hardware.gpus if gpu.kind == "nvidia"]
    meters += amd_meters()
    if working := [meter for meter in meters if meter.read() is not None]:
        return working
    if meters:
        raise refusal(f"the driver of the {meters[0].name} does not report its load")
    if hardware.machine.has_gpu_to_use or hardware.machine.other_gpus:
        raise refusal("only NVIDIA's driver and amdgpu report a card's use, and Vulkan does not")
    raise refusal("this machine has no GPU")
