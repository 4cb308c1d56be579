"""A public server and homes behind NAT, as network namespaces that lead nowhere else."""

import contextlib
import json
import os
import socket
import subprocess
import sys

SERVER = "203.0.113.1"
HOMES = ("cellar", "attic")
_LAN = "192.168.250"
"""Every home has the same addresses, as it would with the same make of router."""

_NAT = """
table ip home {
    chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
    chain through {
        type filter hook forward priority 0; policy drop;
        iifname "lan" accept; ct state established,related accept;
    }
}
"""
_CUT = """
table ip cut {
    chain internet { type filter hook forward priority -9; iifname "wan" drop; oifname "wan" drop; }
}
"""
_SEND_SOCKET = """
import socket, sys
channel, *kind = map(int, sys.argv[1:])
made = socket.socket(*kind)
socket.send_fds(socket.socket(fileno=channel), [b"."], [made.fileno()])
"""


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
    """Its machines are `server` and those of `homes`. By default, each of the HOMES has one."""

    def __init__(self, ip, nft, curl, homes=None):
        self._ip, self._nft, self._curl = ip, nft, curl
        homes = homes or {home: [home] for home in HOMES}
        self._homes = {home: list(machines) for home, machines in homes.items()}
        self._home_of = {machine: home for home in homes for machine in homes[home]}

    @property
    def machines(self):
        return ["server", *self._home_of]

    def lan_address(self, machine):
        return f"{_LAN}.{2 + self._homes[self._home_of[machine]].index(machine)}"

    def public_address(self, home):
        return f"203.0.113.{2 + list(self._homes).index(home)}"

    def inside(self, machine):
        """What to put before a command."""
        return (self._ip, "netns", "exec", _namespace_name(machine))

    def socket(self, machine, family=socket.AF_INET, kind=socket.SOCK_STREAM, protocol=0):
        """Return a new socket that belongs to a machine's network."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            numbers = [str(int(n)) for n in (theirs.fileno(), family, kind, protocol)]
            command = [*self.inside(machine), sys.executable, "-c", _SEND_SOCKET, *numbers]
            subprocess.run(command, pass_fds=[theirs.fileno()], check=True)
            return socket.socket(family, kind, protocol, socket.recv_fds(ours, 1, 1)[1][0])

    def cut(self, home):
        """Packets between a home and the internet vanish. Neither side is told."""
        self._run(f"{home}-router", self._nft, "-f", "-", stdin=_CUT)

    def mend(self, home):
        self._run(f"{home}-router", self._nft, "delete table ip cut")

    def unplug(self, machine):
        """Packets between a machine and its LAN vanish. Neither side is told."""
        self._configure(self._router_of(machine), f"link set {machine} nomaster")

    def plug_in(self, machine):
        self._configure(self._router_of(machine), f"link set {machine} master lan up")

    def move(self, machine, home):
        """Carry a machine to another home, where it gets another address."""
        self._configure(machine, "link delete eth")
        self._home_of[machine] = home
        self._homes[home].append(machine)
        self._wire(machine)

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
            for machine in (*self.machines, *(f"{home}-router" for home in self._homes)):
                made.enter_context(namespace(self._ip, machine))
                self._configure(machine, "link set lo up")
            self._configure("server", *_switch("net", SERVER))
            for home in self._homes:
                self._connect(home)
            for machine in self._home_of:
                self._wire(machine)
            yield self

    def _connect(self, home):
        router = f"{home}-router"
        self._configure(
            router,
            f"link add wan type veth peer name {home} netns {_namespace_name('server')}",
            *_up("wan", self.public_address(home)),
            *_switch("lan", f"{_LAN}.1"),
        )
        self._configure("server", f"link set {home} master net up")
        self._run(router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        self._run(router, self._nft, "-f", "-", stdin=_NAT)

    def _wire(self, machine):
        cable = f"link add name {machine} type veth peer name eth netns {_namespace_name(machine)}"
        self._configure(self._router_of(machine), cable)
        self.plug_in(machine)
        route = f"route add default via {_LAN}.1"
        self._configure(machine, *_up("eth", self.lan_address(machine)), route)

    def _router_of(self, machine):
        return f"{self._home_of[machine]}-router"

    def _configure(self, machine, *lines):
        self._run(machine, self._ip, "-batch", "-", stdin="\n".join(lines))

    def _run(self, machine, *command, stdin=""):
        subprocess.run([*self.inside(machine), *command], input=stdin, text=True, check=True)


def _switch(device, address):
    # Without a MAC address of its own, a bridge would change it as ports come and go.
    return f"link add {device} address 02:00:00:00:00:01 type bridge", *_up(device, address)


def _up(device, address):
    return f"addr add {address}/24 dev {device}", f"link set {device} up"
