"""Installs other people's proxies, each into a virtual environment of its own."""

import shutil
import subprocess
import sys

from filelock import FileLock
from uv import find_uv_bin

PACKAGES = {"litellm": "litellm[proxy]==1.108.22", "sglang": "sglang-router==0.3.2"}
# Without these, LiteLLM downloads two tables when it starts.
LITELLM_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


def peer_environment(peers, name):
    """Return the `bin` folder of another proxy's own virtual environment. Install it if needed."""
    folder = peers / name
    peers.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock", timeout=1000):
        if not (folder / ".complete").exists():
            print(f"Installing {PACKAGES[name]} into {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            create = [find_uv_bin(), "venv", "-q", "-p", sys.executable, folder]
            subprocess.run(create, check=True, timeout=60)
            install = [find_uv_bin(), "pip", "install", "-q", "-p", folder, PACKAGES[name]]
            subprocess.run(install, check=True, timeout=900)
            (folder / ".complete").touch()
    return folder / "bin"
