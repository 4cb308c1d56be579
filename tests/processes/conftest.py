import os

import pytest

from tests.support.network import Network


@pytest.fixture
def with_engine(commands, real):
    """Commands find the real llama-server and starter model, and give each engine one thread."""
    commands.environment |= {"TOKENROOM_CACHE": real.cache, "TOKENROOM_THREADS": 1}
    return real


@pytest.fixture
def network(program_on_path):
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    with Network(*map(program_on_path, ("ip", "nft", "curl"))).built() as network:
        yield network
