import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import structlog
from filelock import FileLock
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.commands import Commands
from tests.support.real_engines import Embedder
from tokenroom_boxagent.attached import ownership
from tokenroom_boxagent.builds import conda
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.engines import detect
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.hardware import machine
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())

# The real engine and model are fetched once, into the cache that `tokenroom up` uses.
CACHE = Path(os.environ.get("TOKENROOM_CACHE") or Settings(home=Path()).cache).absolute()

FETCH = """
import asyncio, os, sys, rattler
async def fetch():
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [sys.argv[2]], virtual_packages=virtual)
    await rattler.install(records, sys.argv[1], show_progress=False)
asyncio.run(fetch())
os._exit(0)  # rattler's threads can crash an interpreter that shuts down right after them
"""


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI is set")
    pytest.skip(f"{what} is missing")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test sees the settings of whoever runs it."""
    for name in list(os.environ):
        if name.startswith(("RVS_", "WRAPPER_", "TOKENROOM_", "LLAMA_", "GGML_", "OLLAMA_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TOKENROOM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TOKENROOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENROOM_LLAMA_RELEASES", "off")
    monkeypatch.setattr(machine, "DRM_FOLDER", tmp_path / "drm")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ownership, "LOCK_FOLDER", tmp_path)
    monkeypatch.setattr(detect, "usual_ports", list)


@pytest.fixture
def program_on_path():
    return lambda name: shutil.which(name) or missing(name)


@dataclass(frozen=True)
class Real:
    cache: Path
    llama_server: Path
    model: Path


@pytest.fixture(scope="session")
def real():
    def quiet(*_):
        pass

    try:
        program = conda.install(CACHE, Variant.CPU, quiet).program
    except SetupError as error:
        missing(f"llama-server ({error})")
    try:
        return Real(
            CACHE, program, sources.obtain(sources.STARTER_SOURCE, CACHE / "models", quiet).parts[0]
        )
    except SetupError as error:
        missing(f"the starter model ({error})")


@pytest.fixture(scope="session")
def embedding_server(real):
    """A real llama-server that embeds. Attach it by its `url`; its model is `e`."""
    with Embedder().serving(real) as server:
        yield server


def from_conda_forge(name, spec):
    """Fetched once."""
    prefix = CACHE / f"test-{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not (prefix / ".complete").exists():
            fetch = [sys.executable, "-c", FETCH, prefix, spec]
            done = subprocess.run(fetch, capture_output=True, text=True, timeout=900)
            if done.returncode:
                missing(f"{name} ({done.stderr[-300:]})")
            (prefix / ".complete").touch()
    return prefix / "bin" / name


@pytest.fixture(scope="session")
def ollama_program():
    return shutil.which("ollama") or from_conda_forge("ollama", "ollama 0.24.* cpu*")


@pytest.fixture(scope="session")
def compose_command():
    docker = shutil.which("docker")
    if (
        docker
        and not subprocess.run([docker, "compose", "version"], capture_output=True).returncode
    ):
        return (docker, "compose")
    return (from_conda_forge("docker-compose", "docker-compose >=2.24"),)


@pytest.fixture
async def cluster(tmp_path, caplog):
    cluster = Cluster(tmp_path / "home")
    async with cluster.exits:
        yield cluster
    crashes = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert not [record for record in crashes if not record.name.startswith("aiohttp.server")]


@pytest.fixture
def commands(tmp_path):
    commands = Commands(tmp_path)
    yield commands
    commands.stop_all()
    for output in commands.outputs():
        assert "Traceback" not in output, output
