"""How llama-server is started, and what its failures mean."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tokenroom_boxagent.files.local import ModelFiles
from tokenroom_boxagent.managed.embedding import Embedding
from tokenroom_boxagent.managed.fit import Demand
from tokenroom_protocol.text import printable, shorten

_OUR_VARIABLES = ("RVS_", "WRAPPER_", "TOKENROOM_", "HF_TOKEN")

# Every failed start exits with 1, so only the log tells them apart.
_START_FAULTS = {
    "invalid magic characters": "the file is not a GGUF model",
    "not within the file bounds": "the model file is cut short; download it again",
    "failed to open GGUF file": "the model file cannot be opened",
    "out of memory": "it ran out of memory; try a smaller --ctx or model",
    "failed to allocate": "it ran out of memory; try a smaller --ctx or model",
}
PORT_TAKEN = "couldn't bind HTTP server socket"


@dataclass(frozen=True)
class Launch:
    program: Path
    model: ModelFiles
    demand: Demand
    draft: ModelFiles | None = None
    devices: tuple[str, ...] = ()
    """As llama-server names them. None of them means the CPU."""
    visible: dict[str, str] = field(default_factory=dict)
    """The variables that hide the other cards."""
    ctx: int | None = None
    slots: int | None = None
    threads: int | None = None
    embedding: Embedding | None = None

    @property
    def paths(self) -> list[Path]:
        return self.model.paths + (self.draft.parts if self.draft else [])

    def command(self, port: int) -> list[str]:
        devices = ",".join(self.devices) or "none"
        command = [str(self.program), "--model", str(self.model.parts[0]), "--device", devices]
        command += ["--jinja", "--no-webui", "--host", "127.0.0.1", "--port", str(port)]
        if self.model.projector:
            command += ["--mmproj", str(self.model.projector)]
            command += [] if self.devices else ["--no-mmproj-offload"]
        if self.draft:
            command += ["--model-draft", str(self.draft.parts[0]), "--device-draft", devices]
        if self.ctx:
            command += ["--ctx-size", str(self.ctx)]
        if self.slots:  # without one pool, each request would get only its slot's share of ctx
            command += ["--parallel", str(self.slots), "--kv-unified"]
        if self.threads:
            command += ["--threads", str(self.threads)]
        return command + (self.embedding.flags if self.embedding else [])

    def environment(self, api_key: str) -> dict[str, str]:
        """The key keeps other users and web pages out, and stays off the process list."""
        # A variable, not a flag: older builds know no --spec-type and would refuse to start.
        drafting = {"LLAMA_ARG_SPEC_TYPE": "draft-simple"} if self.draft else {}
        return drafting | environment(self.visible) | {"LLAMA_API_KEY": api_key}


def environment(visible: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith(_OUR_VARIABLES)} | visible


def start_fault(lines: list[str], exit_code: int | None) -> str:
    for sign, meaning in _START_FAULTS.items():
        if any(sign in line for line in lines):
            return f"{meaning} (llama-server said: {sign})"
    telling = [line for line in lines if re.search("error|invalid|fail|not found", line, re.I)]
    if not lines:
        return f"llama-server exited with code {exit_code} and no message"
    return f"llama-server said: {printable(shorten(telling[0] if telling else lines[-1], 300))}"
