"""Measures a forwarder's delay and memory, and `revoke`. Exits with 1 if a target is missed.

It needs Linux and root, because it makes network namespaces. docs/performance.md has the method.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.forwarder import line
from benchmarks.forwarder.parts import PARTS
from benchmarks.forwarder.site import HUB, MEMBER, SERVER
from benchmarks.process_cluster import nats_server, system_program
from tests.support.network import namespace


def main():
    parser = argparse.ArgumentParser(prog="./scripts/bench forwarder", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if sys.platform != "linux" or os.geteuid() or not Path("/dev/net/tun").exists():
        sys.exit("This benchmark needs Linux with /dev/net/tun, and root. Run it with sudo.")
    if not ((ip := system_program("ip")) and nats_server()):
        sys.exit("ip or nats-server is missing. On Debian, install iproute2 and nats-server.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces are removed
    folder = tempfile.mkdtemp(prefix="tokenroom-forwarder-")
    print(f"The logs are in {folder}", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        member, server, hub = (
            stack.enter_context(namespace(ip, name)) for name in ("member", "server", "hub")
        )
        stack.enter_context(line.laid("to-member", member, MEMBER, server, SERVER))
        stack.enter_context(line.laid("to-hub", hub, HUB, server, SERVER))
        # The server also routes, so a member can reach the hub over the same lines without it.
        routing = "echo 1 > /proc/sys/net/ipv4/ip_forward"
        subprocess.run([*line.inside(server), "sh", "-c", routing], check=True)
        command = [*line.inside(member), sys.executable, "-m", f"{__package__}.measure"]
        measuring = stack.enter_context(
            subprocess.Popen([*command, folder, server, hub, *dict.fromkeys(options.only)])
        )
        stack.callback(measuring.terminate)
        sys.exit(measuring.wait())


main()
