"""Turns a model's settings into llama-server's command line and environment.

docs/performance.md has the measurements behind the defaults.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from tokenroom_boxagent.builds import build
from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.engines.base import Engine
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.llamacpp import LlamaServer
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.embedding import EmbeddingSetup
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.options import Tuning

_ALL_LAYERS = "999"
_ENGINE_BATCH_SIZE = 2048
# After 6 tokens that the conversation already had, it proposes the 8 that followed there. The
# engine's own 12 and 48 match too seldom, and waste too much when the text goes another way.
_NGRAM_SIZES = {"--spec-ngram-simple-size-n": 6, "--spec-ngram-simple-size-m": 8}


@dataclass(frozen=True)
class Launch:
    build: Build
    group: DeviceGroup
    model: ModelFiles
    draft: ModelFiles | None = None
    ctx: int | None = None
    slots: int | None = None
    tuning: Tuning = field(default_factory=Tuning)
    embedding: EmbeddingSetup | None = None
    speculates: bool = False
    """Whether it drafts from n-grams of the conversation."""
    spills: bool = False
    """Whether the engine may move layers to the CPU."""
    fits_ram: bool = False
    """Whether it runs on the CPU, and the RAM is known to hold all of it."""
    memory_bytes: int = 0
    """What it will take of its group's memory."""
    identity: ModelIdentity | None = None
    file_stats: tuple[int, int] | None = None
    """The size of the model's files, and when they were written."""
    program_name: ClassVar[str] = "llama-server"
    has_other_builds: ClassVar[bool] = True
    """Whether fallbacks and `tokenroom engine update` apply to its engine."""

    @property
    def paths(self) -> list[Path]:
        return self.model.paths + (self.draft.parts if self.draft else [])

    @property
    def on_gpu(self) -> bool:
        return bool(self.group.labels)

    @property
    def device_list(self) -> str:
        return ",".join(self.group.labels) or "none"

    @property
    def memory_flags(self) -> list[str]:
        """The flags that decide how much memory it takes. llama-fit-params gets the same."""
        tuning = self.tuning
        batch_size, ubatch_size = tuning.batch_size, tuning.ubatch_size
        if self.embedding and not self.embedding.splits_input:
            batch_size = ubatch_size = self.ctx  # a whole text must fit into one batch
        elif batch_size is None and (ubatch_size or 0) > _ENGINE_BATCH_SIZE:
            batch_size = ubatch_size  # or the engine would quietly cut the ubatch down
        flags = {
            "--device": self.device_list,
            "--ctx-size": self.ctx,
            "--batch-size": batch_size,
            "--ubatch-size": ubatch_size,
            "--flash-attn": {True: "on", False: "off", None: None}[tuning.flash_attention],
            "--cache-type-k": tuning.cache_type,
            "--cache-type-v": tuning.cache_type,
        }
        if tuning.experts_in_ram == "all":
            return [*_flags(flags), "--cpu-moe"]
        return _flags(flags | {"--n-cpu-moe": tuning.experts_in_ram})

    def command(self, port: int, api_key: str = "") -> list[str]:
        command = [str(self.build.program), "--model", str(self.model.parts[0])]
        command += self.memory_flags + _flags({"--threads": self.tuning.threads})
        command += _flags({"--spec-draft-n-max": self.tuning.draft_tokens})
        command += _flags(_NGRAM_SIZES) if self.speculates else []
        command += ["--jinja", "--no-webui", "--host", "127.0.0.1", "--port", str(port)]
        if self.fits_ram:  # the weights are read at once, and our own first request warms it up
            command += ["--no-warmup"]
        if self.model.projector:
            command += ["--mmproj", str(self.model.projector)]
            command += [] if self.on_gpu else ["--no-mmproj-offload"]
        if self.draft:
            command += ["--model-draft", str(self.draft.parts[0])]
            command += ["--device-draft", self.device_list]
        if self.slots:  # without one pool, each request would get only its slot's share of ctx
            command += ["--parallel", str(self.slots), "--kv-unified"]
        if self.embedding:
            command += ["--embeddings", "--pooling", self.embedding.pooling]
        return command

    @property
    def variables(self) -> dict[str, str]:
        """Our defaults. Unlike flags, variables let the user override them and suit old builds."""
        defaults = {}
        if kinds := ["ngram-simple"] * self.speculates + ["draft-simple"] * bool(self.draft):
            defaults["LLAMA_ARG_SPEC_TYPE"] = ",".join(kinds)
        if self.fits_ram:  # the CPU reads weights faster from its own memory than from a file
            defaults["LLAMA_ARG_LOAD_MODE"] = "none"
        if self.on_gpu:
            defaults["MTMD_BACKEND_DEVICE"] = self.group.labels[0]  # the projector's GPU
        if self.on_gpu and not self.spills:
            # Left to itself, the engine moves what does not fit to the CPU, and says nothing.
            defaults["LLAMA_ARG_N_GPU_LAYERS"] = _ALL_LAYERS
            defaults["LLAMA_ARG_N_GPU_LAYERS_DRAFT"] = _ALL_LAYERS
        if self.ctx and not self.spills:
            defaults["LLAMA_ARG_FIT"] = "off"  # nothing is left for it to fit
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        return unset | self.group.visible

    def environment(self, api_key: str) -> dict[str, str]:
        """Return the variables with the API key, which `ps` would show if it were a flag."""
        return build.environment(self.variables | {"LLAMA_API_KEY": api_key})

    def endpoint(self, port: int, api_key: str, limits: Limits) -> Endpoint:
        return Endpoint(f"http://127.0.0.1:{port}", api_key, limits)

    def adapter(self, endpoint: Endpoint) -> Engine:
        return LlamaServer(endpoint)


def _flags(values: Mapping[str, str | int | None]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, str(value))]
