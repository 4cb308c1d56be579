from pathlib import Path

import pytest

from tests.support.kinds import CTX
from tests.support.real_engines import LlamaServer, Ollama, Router, Thinker


@pytest.fixture(scope="session")
def llama_server(real):
    with LlamaServer().serving(real) as server:
        yield server


@pytest.fixture
def thinking_server(real):
    with Thinker().serving(real) as server:
        yield server


@pytest.fixture(scope="session")
def running_router(real, tmp_path_factory):
    with Router().serving(real, tmp_path_factory.mktemp("router")) as server:
        yield server


@pytest.fixture(scope="session")
def running_ollama(real, ollama_program, tmp_path_factory):
    with Ollama().serving(ollama_program, real, tmp_path_factory.mktemp("ollama")) as server:
        yield server


def with_only_theirs(server):
    for name in server.resident().keys() - {"theirs"}:
        server.unload(name)
    if not server.resident():
        server.load("theirs")
    return server


@pytest.fixture
def router(running_router):
    """With another program's model `theirs` loaded."""
    return with_only_theirs(running_router)


@pytest.fixture
def ollama(running_ollama):
    """With another program's model `theirs` loaded."""
    return with_only_theirs(running_ollama)


@pytest.fixture(scope="module")
def tool_server(real, request):
    """The small model's own template has no tools, so it gets one in the Hermes style."""
    server, template = LlamaServer(), Path(__file__).with_name("tools.jinja")
    ctx = getattr(request, "param", CTX)
    flags = ["-m", real.model, "-a", "m", "-c", ctx, "-t", 1, "-np", 1, "--port", server.port]
    with server.running([real.llama_server, *flags, "--chat-template-file", template], "/props"):
        yield server
