"""Makes loopback stand in for a LAN, on which each process is a machine that nobody uses.

python -m tests.support.loopback_lan NUMBER ANNOUNCE_PORT WAKE_PORT ARGUMENT ...
runs `tokenroom ARGUMENT ...` as the machine with that number.
"""

import sys
from ipaddress import IPv4Interface

from tokenroom_boxagent.hardware.machine_use import MachineUse
from tokenroom_common import lan

BROADCAST = "127.255.255.255"


def card(number):
    mac = bytes([2, 0, 0, 0, 0, number])
    return lan.NetworkCard("eth", IPv4Interface(f"127.0.1.{number}/8"), mac)


def install(set_attribute, number, announce_port, wake_port):
    set_attribute(lan, "ANNOUNCE_PORT", announce_port)
    set_attribute(lan, "WAKE_PORT", wake_port)
    set_attribute(lan, "network_cards", lambda: [card(number)])
    set_attribute(lan, "cards_that_wake", lambda: [card(number)])
    set_attribute(lan, "is_this_machine", lambda _: False)
    set_attribute(MachineUse, "read", lambda *_: None)


def command(number, announce_port, wake_port):
    """Return what to run in place of `tokenroom`."""
    return [sys.executable, "-m", __name__, *map(str, (number, announce_port, wake_port))]


if __name__ == "__main__":
    from tokenroom_cli.main import main

    install(setattr, *map(int, sys.argv[1:4]))
    del sys.argv[1:4]
    main()
