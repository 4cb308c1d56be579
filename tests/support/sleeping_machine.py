"""A sleep command that freezes its box until a magic packet for the box's address arrives.

python sleeping_machine.py MAC HOST PORT WAKING_S [LOST_PACKETS]
"""

import os
import shlex
import signal
import socket
import sys
import time

_LONGEST_SLEEP_S = 120


def command(mac, host="0.0.0.0", port=9, waking_s=1, lost_packets=0):
    """Return the value for TOKENROOM_SLEEP_COMMAND."""
    arguments = (__file__, mac.hex(), host, port, waking_s, lost_packets)
    return shlex.join([sys.executable, "-I", "-S", *map(str, arguments)])


def sleep(mac, host, port, waking_s, lost_packets):
    box, give_up_at = os.getppid(), time.monotonic() + _LONGEST_SLEEP_S
    with socket.socket(type=socket.SOCK_DGRAM) as card:
        card.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        card.bind((host, int(port)))
        card.settimeout(0.5)
        os.kill(box, signal.SIGSTOP)
        needed = 1 + int(lost_packets)
        while needed:
            if os.getppid() != box or time.monotonic() > give_up_at:
                return  # the box stays frozen, so a test that never wakes it fails
            try:
                needed -= card.recv(1024) == b"\xff" * 6 + bytes.fromhex(mac) * 16
            except TimeoutError:
                continue
    time.sleep(float(waking_s))
    if os.getppid() == box:
        os.kill(box, signal.SIGCONT)


if __name__ == "__main__":
    sleep(*sys.argv[1:])
