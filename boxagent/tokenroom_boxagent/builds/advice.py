"""Describes a box's build to the operator, and says how to get a faster one."""

from tokenroom_boxagent.builds.build import CONDA, OWN, TESTED_TAG, Build
from tokenroom_boxagent.builds.search import BuildOptions
from tokenroom_boxagent.builds.state import BuildState
from tokenroom_boxagent.builds.variants import variants_for, why_not_cuda
from tokenroom_boxagent.hardware.machine import Machine
from tokenroom_protocol.commands import BuildDetail


def describe(
    build: Build, state: BuildState, machine: Machine, options: BuildOptions
) -> BuildDetail:
    if build.variant is None:
        return BuildDetail(origin=OWN, tag=build.tag)
    remarks = [f"Passed over {reason}" for reason in state.passed_over if state.key == build.key]
    if build.variant.backend != "cuda":
        remarks += filter(None, [why_not_cuda(machine)])
    remarks += filter(None, [faster_build(build, machine, options)])
    return BuildDetail(
        origin=CONDA if build.channel == CONDA else "release",
        tag=build.tag,
        variant=build.variant,
        previous=state.previous,
        remarks=remarks,
    )


def faster_build(build: Build, machine: Machine, options: BuildOptions) -> str | None:
    """Say how to get a faster or newer build, if there is one."""
    if build.variant and build.variant.rank > variants_for(machine)[0].rank:
        return None  # no release is as fast on this machine
    fix = f"run `tokenroom engine update {TESTED_TAG}`"
    if options.releases is None:
        fix = f"unset TOKENROOM_LLAMA_RELEASES and {fix}"
    if build.channel == CONDA and machine.arch == "x64":
        return (
            "conda-forge's build has no AVX, so on the CPU it writes about half as fast as "
            f"llama.cpp's own. To get the faster one, {fix}."
        )
    if build.tag and int(build.tag[1:]) < int(TESTED_TAG[1:]):
        return f"tokenroom was tested with a newer llama.cpp than {build.tag}. To get it, {fix}."
    return None
