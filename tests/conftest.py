import contextlib
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import structlog
from filelock import FileLock
from hypothesis import settings

from tests.support import debian
from tests.support.cluster import Cluster
from tests.support.commands import Commands
from tests.support.ports import free_port
from tests.support.proxies import peer_environment
from tests.support.real_engines import Embedder
from tokenroom_boxagent.attached import ownership
from tokenroom_boxagent.builds import conda
from tokenroom_boxagent.builds.build import TESTED_TAG
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.engines import detect
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.hardware import machine
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import SetupError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())
# A shell's background jobs ignore SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The real engines and model are fetched once. Not into the cache that `tokenroom up` uses,
# where conda-forge's build would keep it from fetching the faster one.
CACHE = Path(os.environ.get("TOKENROOM_CACHE") or Settings(home=Path()).cache).absolute() / "tests"

FETCH = """
import asyncio, os, sys, rattler
async def fetch():
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [sys.argv[2]], virtual_packages=virtual)
    await rattler.install(records, sys.argv[1], show_progress=False)
asyncio.run(fetch())
os._exit(0)  # rattler's threads can crash an interpreter that shuts down right after them
"""


def pytest_addoption(parser):
    parser.addoption(
        "--build",
        choices=["conda-forge", "debian"],
        default="conda-forge",
        help="The real llama-server. With debian, only the tests that start it are run.",
    )


def pytest_collection_modifyitems(config, items):
    def starts_llama_server(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        return bool(names & {"real", "llama_server", "router"})

    if config.option.build == "debian":
        config.hook.pytest_deselected(items=[i for i in items if not starts_llama_server(i)])
        items[:] = filter(starts_llama_server, items)


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI is set")
    pytest.skip(f"{what} is missing")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path, pytestconfig):
    """No test sees the settings of whoever runs it, their models, or the real release list."""
    for name in list(os.environ):
        if name.startswith(("RVS_", "WRAPPER_", "TOKENROOM_", "LLAMA_", "GGML_", "OLLAMA_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TOKENROOM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TOKENROOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENROOM_FIND_MODELS", "off")
    # Debian's build lies in the cache as a release, which `off` would pass over.
    closed = f"http://127.0.0.1:{free_port()}" if pytestconfig.option.build == "debian" else "off"
    monkeypatch.setenv("TOKENROOM_LLAMA_RELEASES", closed)
    monkeypatch.setattr(machine, "DRM_FOLDER", tmp_path / "drm")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ownership, "LOCK_FOLDER", tmp_path)
    monkeypatch.setattr(detect, "usual_ports", list)


@pytest.fixture(scope="session")
def program_on_path():
    return lambda name: shutil.which(name) or missing(name)


@dataclass(frozen=True)
class Real:
    cache: Path
    llama_server: Path
    model: Path


def quiet(*_):
    pass


@pytest.fixture(scope="session")
def starter():
    folders = ModelFolders(CACHE / "models")
    try:
        return sources.obtain(sources.STARTER_SOURCE, folders, quiet).parts[0]
    except SetupError as error:
        missing(f"the starter model ({error})")


@pytest.fixture(scope="session")
def real(pytestconfig, starter):
    try:
        if pytestconfig.option.build == "conda-forge":
            return Real(CACHE, conda.install(CACHE, Variant.CPU, quiet).program, starter)
        cache = CACHE / "with-debian"
        program = cache / "engines" / f"{TESTED_TAG}-cpu" / "llama-server"
        links = {program.parent: debian.unpacked(CACHE), cache / "models": CACHE / "models"}
    except (SetupError, debian.UnavailableError) as error:
        missing(f"llama-server ({error})")
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(target)
    return Real(cache, program, starter)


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
def litellm_program():
    try:
        return peer_environment(CACHE, "litellm") / "litellm"
    except subprocess.SubprocessError as error:
        missing(f"LiteLLM ({error})")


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
