"""How llama-server is started for one pin."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tokenroom_boxagent.builds import build
from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.managed import tuning
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.embedding import EmbeddingSetup
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.options import Tuning

_ALL_LAYERS = "999"


@dataclass(frozen=True)
class Launch:
    build: Build
    place: DeviceGroup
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
    """What it will take of its place's memory."""
    identity: ModelIdentity | None = None

    @property
    def paths(self) -> list[Path]:
        return self.model.paths + (self.draft.parts if self.draft else [])

    @property
    def on_gpu(self) -> bool:
        return bool(self.place.labels)

    @property
    def device_list(self) -> str:
        return ",".join(self.place.labels) or "none"

    @property
    def memory_flags(self) -> list[str]:
        """The flags that decide how much memory it takes. llama-fit-params gets the same."""
        flags = ["--device", self.device_list]
        flags += ["--ctx-size", str(self.ctx)] if self.ctx else []
        if self.embedding and self.ctx:
            flags += self.embedding.batch_flags(self.ctx)
        return flags + tuning.memory_flags(self.tuning)

    def command(self, port: int) -> list[str]:
        command = [str(self.build.program), "--model", str(self.model.parts[0])]
        command += [
            *self.memory_flags,
            *tuning.speed_flags(self.tuning, speculates=self.speculates),
        ]
        command += ["--jinja", "--no-webui", "--host", "127.0.0.1", "--port", str(port)]
        if self.model.projector:
            command += ["--mmproj", str(self.model.projector)]
            command += [] if self.on_gpu else ["--no-mmproj-offload"]
        if self.draft:
            command += ["--model-draft", str(self.draft.parts[0])]
            command += ["--device-draft", self.device_list]
        if self.slots:  # without one pool, each request would get only its slot's share of ctx
            command += ["--parallel", str(self.slots), "--kv-unified"]
        return command + (self.embedding.flags if self.embedding else [])

    @property
    def variables(self) -> dict[str, str]:
        """Our defaults go as variables: the user's own win, and a build ignores unknown ones."""
        defaults = tuning.default_variables(
            fits_ram=self.fits_ram, has_draft=self.draft is not None, speculates=self.speculates
        )
        if self.on_gpu:
            defaults["MTMD_BACKEND_DEVICE"] = self.place.labels[0]  # else the first that it sees
        if self.on_gpu and not self.spills:
            # Left to itself, the engine moves what does not fit to the CPU, and says nothing.
            defaults["LLAMA_ARG_N_GPU_LAYERS"] = _ALL_LAYERS
            defaults["LLAMA_ARG_N_GPU_LAYERS_DRAFT"] = _ALL_LAYERS
        if self.ctx and not self.spills:
            defaults["LLAMA_ARG_FIT"] = "off"  # nothing is left for it to fit
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        return unset | self.place.visible

    def environment(self, api_key: str) -> dict[str, str]:
        """The key keeps other users and web pages out, and stays off the process list."""
        return build.environment(self.variables | {"LLAMA_API_KEY": api_key})
