"""Shapes one home's line to the server. A request crosses two, so its round trip is 40 ms."""

import contextlib
import os
import subprocess
import sys

from benchmarks.lines import shaper
from benchmarks.process_cluster import ROOT, system_program

LINE = shaper.Line(up_mbit=10, down_mbit=100, round_trip_s=0.02, buffer_s=0.1)


def inside(namespace):
    """Return what to put before a command."""
    return [system_program("ip"), "netns", "exec", namespace]


def configure(namespace, *orders):
    command = [*inside(namespace), system_program("ip"), "-batch", "-"]
    subprocess.run(command, input="\n".join(orders), text=True, check=True)


@contextlib.contextmanager
def laid(name, home, home_address, server, server_address):
    """Join two namespaces with a line. The home sends everything over it."""
    command = [*inside(home), sys.executable, "-m", __name__]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
        line.stdin.write(b"\n")
        line.stdin.flush()
        line.stdout.readline()  # it answers once it has made the devices
        configure(home, f"link set {shaper.HUB_DEVICE} netns {server} name {name}")
        for namespace, device, address, other in [
            (home, shaper.HOME_DEVICE, home_address, "default"),
            (server, name, server_address, home_address),
        ]:
            configure(
                namespace,
                "link set lo up",
                f"addr add {address} dev {device}",
                f"link set {device} txqueuelen 10000 up",  # only the shaper drops packets
                f"route add {other} dev {device} congctl cubic",
            )
        yield


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.nice(-15)  # a real line does not slow down when the cores are busy
    with contextlib.suppress(KeyboardInterrupt):
        shaper.forward(LINE)
