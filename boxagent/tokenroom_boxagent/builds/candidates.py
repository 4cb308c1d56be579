"""The order in which a box tries builds. It does no I/O."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from tokenroom_boxagent.builds.build import CONDA
from tokenroom_boxagent.builds.variants import Variant


class Candidate(NamedTuple):
    channel: str
    variant: Variant
    stands_for_backend: bool = True
    """If it cannot use the GPU, the other builds with its backend are not worth a download."""

    @property
    def key(self) -> str:
        return f"{self.channel} {self.variant}"


def candidates(
    variants: list[Variant], tag: str | None, kept_conda: Collection[Variant]
) -> list[Candidate]:
    """For each backend, llama.cpp's release `tag` comes first and conda-forge's build second.

    `kept_conda` are the conda-forge builds of a box that already runs on them. It keeps them for
    as long as they work, even if they were not chosen for its cards.
    """
    has_gpu = variants != [Variant.CPU]
    order = [
        Candidate(CONDA, variant, stands_for_backend=False)
        for variant in Variant
        if variant in kept_conda and variant is not Variant.CPU
        if variant in variants or (has_gpu and variant.backend == "cuda")
    ]
    for backend, group in itertools.groupby(variants, lambda variant: variant.backend):
        channels = [tag] if backend == "rocm" else [tag, CONDA]  # conda-forge has no ROCm build
        if backend == "cpu" and kept_conda:
            channels.reverse()
        pairs = itertools.product(filter(None, channels), group)
        order += [Candidate(*pair) for pair in pairs if pair not in [c[:2] for c in order]]
    return order
