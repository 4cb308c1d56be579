"""Picks the shell's variables that a service needs, and tells the secret ones from the rest."""

import contextlib
import os
import re

from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_cli.settings import Settings
from tokenroom_common.setting_sources import variable_name
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

_OURS = ("TOKENROOM_", "RVS_", "WRAPPER_")
# What the engines, the GPU drivers, downloads and Python itself read.
_OTHERS = re.compile(
    r"(LLAMA|GGML|OLLAMA|HF|HUGGING_FACE|CUDA|HIP|HSA|ROCR|ONEAPI|VK|OMP|SSL_CERT)_\w+"
    r"|(?i:(https?|wss?|all|no)_proxy)|(DY)?LD_LIBRARY_PATH|(REQUESTS|CURL)_CA_BUNDLE"
    r"|PATH|HOME|XDG_CACHE_HOME|PYTHONPATH|PYTHONUSERBASE"
)
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$")
_CREDENTIAL = re.compile(
    r"://[^\s,]*@"
    r"|^[^\s/:@]+:[^\s/@]+@[^\s/]+/?$"  # a proxy may be given without its scheme
    r"|[?&][\w-]*(token|key|secret|password|sig|signature)=",
    re.IGNORECASE,
)
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def holds_credential(text: str) -> bool:
    """Return whether `text` has a URL with a password or a token in it."""
    return bool(_CREDENTIAL.search(text))


def _engine_key_variables(settings: Settings) -> set[str | None]:
    names = set()
    for text in settings.engines:
        with contextlib.suppress(SetupError):  # a service with a box has been refused by now
            spec = EngineSpec.parse(text, settings.engine_api_key)
            names |= {each.key_variable for each in (spec, *spec.studios)}
    return names


def from_shell(settings: Settings) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that anyone may read, and the secret ones."""
    # Ours are secret unless they are known not to be, so that a new setting cannot leak.
    shown = [name for name, field in Settings.model_fields.items() if field.repr]
    shown += [f"limits.{name}" for name in Limits.model_fields]
    harmless = {*map(variable_name, shown), "TOKENROOM_COMMAND"} - {"TOKENROOM_VIA"}
    engine_keys = _engine_key_variables(settings)
    public: dict[str, str] = {}
    secret: dict[str, str] = {}
    for name, value in sorted(os.environ.items()):
        ours = name.startswith(_OURS)
        wanted = ours or name in engine_keys or _OTHERS.fullmatch(name)
        # An empty setting is unset, but an empty CUDA_VISIBLE_DEVICES hides the GPUs.
        if not wanted or not _SHELL_NAME.fullmatch(name) or (ours and not value):
            continue
        by_name = name not in harmless if ours else name in engine_keys or _SECRET_NAME.search(name)
        # Only the file of secrets can hold any byte.
        hidden = by_name or holds_credential(value) or not value.isprintable()
        (secret if hidden else public)[name] = value
    public["TOKENROOM_HOME"] = str(settings.home.absolute())
    public["TOKENROOM_CACHE"] = str(settings.cache.absolute())
    return public, secret
