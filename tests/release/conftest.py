import contextlib
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.conftest import CACHE, missing
from tests.support import llama_server, versions
from tests.support.engine import ScriptedEngine
from tests.support.ports import free_port


@pytest.fixture(scope="session")
def release_python():
    if not versions.has_released_commit():
        missing(f"the released commit {versions.RELEASED_COMMIT[:7]} (try `git fetch --unshallow`)")
    return versions.install_release(CACHE)


@pytest.fixture(autouse=True)
def only_own_servers(commands, tmp_path):
    """Keep the processes of both versions off the default ports, and from downloading anything.

    No variable keeps `doctor`, or a box with neither an engine nor a pin, from looking for engines
    on their usual ports. So these tests run neither.
    """
    commands.environment |= {
        "TOKENROOM_RELAY_PORT": 0,
        "TOKENROOM_BOX_PORT": 0,
        "TOKENROOM_GATEWAY_PORT": 0,
        "TOKENROOM_LLAMA_SERVER": llama_server.install(tmp_path / "llama"),
        "TOKENROOM_CPU_CARDS": 2,
        "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "HF_HOME": tmp_path / "huggingface",
    }


@pytest.fixture
def old(commands, release_python):
    return versions.Version(commands, release_python)


@pytest.fixture
def new(commands):
    return versions.Version(commands, Path(sys.executable))


@pytest.fixture
async def start_engine():
    async with contextlib.AsyncExitStack() as exits:

        async def start(kind=ScriptedEngine, **options):
            engine = await kind(**options).start()
            exits.push_async_callback(engine.stop)
            return engine

        yield start


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session
