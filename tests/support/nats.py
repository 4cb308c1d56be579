"""A real NATS server on loopback."""

import contextlib
import subprocess

from benchmarks.process_cluster import nats_server
from tests.conftest import missing
from tests.support.ports import free_port


@contextlib.contextmanager
def nats_node(port=None):
    port = port or free_port()
    command = [nats_server() or missing("nats-server"), "-a", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"nats://127.0.0.1:{port}", server
        finally:
            server.kill()
