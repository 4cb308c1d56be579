"""Decides in which order a box tries builds. It does no I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from tokenroom_boxagent.builds.build import CONDA, BuildId
from tokenroom_boxagent.builds.variants import Variant, conda_variants_for, variants_for
from tokenroom_boxagent.hardware.machine import Machine


@dataclass(frozen=True)
class Candidate(BuildId):
    variant: Variant
    rules_out_backend: bool = True
    """If it cannot use the GPU, the other builds with its backend are not worth a download."""


def candidates(
    machine: Machine, tag: str | None, kept_conda: Collection[Variant]
) -> list[Candidate]:
    """List the builds to try. For each backend, the release `tag` comes before conda-forge's build.

    `kept_conda` are the conda-forge builds of a box that already runs on them. It keeps them for
    as long as they work, even if they were not chosen for its cards.
    """
    from_conda = conda_variants_for(machine)
    fresh = [Candidate(tag, variant) for variant in variants_for(machine) if tag]
    fresh += [Candidate(CONDA, variant) for variant in from_conda]
    fresh.sort(key=lambda candidate: -candidate.variant.rank)
    kept = [
        Candidate(CONDA, variant, rules_out_backend=False)
        for variant in Variant
        if variant in kept_conda
        if variant in from_conda or (machine.nvidia_cards and variant.backend == "cuda")
    ]
    # A build that cannot use the GPU gives way to one that can, but not to another for the CPU.
    first = [c for c in kept if c.variant is not Variant.CPU or not machine.has_gpu_to_use]
    order = first + [c for c in fresh if c.variant is not Variant.CPU] + kept + fresh
    keys = [candidate.key for candidate in order]
    return [candidate for n, candidate in enumerate(order) if candidate.key not in keys[:n]]
