"""A public server and two homes behind NAT, as network namespaces that lead nowhere else."""

import contextlib
import json
import os
import subprocess

SERVER = "203.0.113.1"
HOMES = ("cellar", "attic")
HOME_ADDRESS = "192.168.250.2"

_NAT = """
table ip home {
    chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
    chain through {
        type filter hook forward priority 0; policy drop;
        iifname "lan" accept; ct state established,related accept;
    }
}
"""
_CUT = "table ip cut { chain every { type filter hook forward priority -9; policy drop; }; }"


@contextlib.contextmanager
def namespace(ip, machine):
    """Make an empty network namespace, yield its name, and remove it."""
    name = _namespace_name(machine)
    subprocess.run([ip, "netns", "add", name], check=True)
    try:
        yield name
    finally:
        subprocess.run([ip, "netns", "delete", name])


def _namespace_name(machine):
    return f"tr{os.getpid()}-{machine}"


class Network:
    """Its machines are `server` and the HOMES."""

    def __init__(self, ip, nft, curl):
        self._ip, self._nft, self._curl = ip, nft, curl

    def inside(self, machine):
        """What to put before a command."""
        return (self._ip, "netns", "exec", _namespace_name(machine))

    def cut(self, home):
        """Packets vanish, as when a plug is pulled: neither side is told."""
        self._run(f"{home}-router", self._nft, _CUT)

    def mend(self, home):
        self._run(f"{home}-router", self._nft, "delete table ip cut")

    def http(self, machine, url, *headers, body=None):
        """The status, which is 0 without an answer, and the text."""
        flags = ["--silent", "--noproxy", "*", "--max-time", "60", "--write-out", "%{http_code}"]
        flags += [part for header in headers for part in ("--header", header)]
        flags += ["--data", json.dumps(body)] if body is not None else []
        command = [*self.inside(machine), self._curl, *flags, url]
        output = subprocess.run(command, capture_output=True, text=True).stdout
        return int(output[-3:]), output[:-3]

    @contextlib.contextmanager
    def built(self):
        with contextlib.ExitStack() as made:
            for machine in ("server", *HOMES, *(f"{home}-router" for home in HOMES)):
                made.enter_context(namespace(self._ip, machine))
                self._configure(machine, "link set lo up")
            self._configure("server", "link add net type bridge", *_up("net", SERVER))
            for number, home in enumerate(HOMES, 2):
                self._connect(home, f"203.0.113.{number}")
            yield self

    def _connect(self, home, public_address):
        router = f"{home}-router"
        self._configure(
            router,
            f"link add wan type veth peer name {home} netns {_namespace_name('server')}",
            f"link add lan type veth peer name eth netns {_namespace_name(home)}",
            *_up("wan", public_address),
            *_up("lan", "192.168.250.1"),
        )
        self._configure("server", f"link set {home} master net up")
        self._configure(home, *_up("eth", HOME_ADDRESS), "route add default via 192.168.250.1")
        self._run(router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        self._run(router, self._nft, "-f", "-", stdin=_NAT)

    def _configure(self, machine, *lines):
        self._run(machine, self._ip, "-batch", "-", stdin="\n".join(lines))

    def _run(self, machine, *command, stdin=""):
        subprocess.run([*self.inside(machine), *command], input=stdin, text=True, check=True)


def _up(device, address):
    return f"addr add {address}/24 dev {device}", f"link set {device} up"
