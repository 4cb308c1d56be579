"""Explains why a program of llama.cpp or whisper.cpp failed, from its log."""

import re
import signal
from collections.abc import Iterable
from enum import Enum, auto

from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import printable, shorten


class FailureCause(Enum):
    MODEL = auto()
    """The file or its options, on any build."""
    MEMORY = auto()
    PORT = auto()
    BUILD = auto()
    """Nothing else explains it, so another build may do better."""


class EngineFailure(SetupError):
    def __init__(self, message: str, cause: FailureCause = FailureCause.BUILD) -> None:
        super().__init__(message)
        self.cause = cause

    @property
    def names_gpu(self) -> bool:
        """Whether the message points to a GPU's backend."""
        return bool(re.search(_GPU_FAULT, self.message, re.IGNORECASE))


_GPU_FAULT = r"(CUDA|ROCm|rocBLAS) error|vk::|ggml_(cuda|vulkan|metal)"
_TOO_NEW = "the model is newer than this llama-server; run `tokenroom engine update`"
# Every failed start exits with 1, so only the log tells the causes apart.
# Each row has a pattern, its cause, and what to tell the user.
_CAUSES = [
    ("couldn't bind (HTTP|to) server socket", FailureCause.PORT, ""),
    ("invalid magic characters", FailureCause.MODEL, "the file is not a GGUF model"),
    ("not within the file bounds", FailureCause.MODEL, "the file is cut short; download it again"),
    ("failed to open GGUF file", FailureCause.MODEL, "the model file cannot be opened"),
    ("unknown (model architecture|pre-tokenizer type)", FailureCause.MODEL, _TOO_NEW),
    ("unknown projector type|has invalid ggml type", FailureCause.MODEL, _TOO_NEW),
    (
        "out of memory|failed to allocate|unable to allocate|OutOfDeviceMemory",
        FailureCause.MEMORY,
        "it ran out of memory; try a smaller --ctx or model",
    ),
    (_GPU_FAULT, FailureCause.BUILD, ""),
    ("error loading model|llama_init_from_model|while handling", FailureCause.MODEL, ""),
    ("^whisper_model_load", FailureCause.MODEL, ""),
    ("mtmd|clip_init|chat template|draft|speculative", FailureCause.MODEL, ""),
]
_PREFIX = re.compile(r"^(?:\d+\.\d\d\.\d{3}\.\d{3} )?([DIWE]) ")
_SOUNDS_BAD = re.compile("error|invalid|fail|not found|unknown|assert|couldn't bind", re.IGNORECASE)
# These come before the line with the cause, and hold none of their own.
_ONLY_ANNOUNCES = re.compile(r"ggml_cuda_compute_forward|: (CUDA|ROCm) error$|^terminate called")
# A backend says this at every start if it has no device, such as CUDA on a CPU card.
_HARMLESS = re.compile(
    r"ggml_cuda_init: failed to initialize|XDG_RUNTIME_DIR|ggml_vulkan: No dev"
    r"|ggml_backend_load_best: failed to enumerate"
)


def explain(
    log: Iterable[str], exit_code: int | None, program: str = "llama-server"
) -> EngineFailure:
    """Return the failure that the log's first known error shows. Later errors can mislead."""
    lines = [line.strip() for line in log if line.strip()]
    errors = [_PREFIX.sub("", line) for line in lines if _is_error(line)]
    if not errors and exit_code == -signal.SIGKILL:
        return EngineFailure(f"{program} was killed, perhaps for lack of RAM", FailureCause.MEMORY)
    if not errors:
        last = f"; its last line was: {_quote(lines[-1])}" if lines else " and no message"
        return EngineFailure(f"{program} exited with code {exit_code}{last}")
    errors = [line for line in errors if not _ONLY_ANNOUNCES.search(line)] or errors
    for line in errors:
        for pattern, cause, meaning in _CAUSES:
            if re.search(pattern, line, re.IGNORECASE):
                said = f"{program} said: {_quote(line)}"
                return EngineFailure(f"{meaning} ({said})" if meaning else said, cause)
    return EngineFailure(f"{program} said: {_quote(errors[0])}")


def backend_error_in(log: str) -> str:
    """Return the line that says why a backend found no device, or an empty string."""
    lines = (line for line in log.splitlines() if re.search("fail|error|no dev", line, re.I))
    return _quote(_PREFIX.sub("", next(lines, "").strip()))


def _is_error(line: str) -> bool:
    if _HARMLESS.search(line):
        return False
    if level := _PREFIX.match(line):
        return level[1] == "E"
    return bool(_SOUNDS_BAD.search(line))


def _quote(line: str) -> str:
    return printable(shorten(line, 400))
