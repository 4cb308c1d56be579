"""Carries IP packets between two TUN devices, with a line's rate, delay, buffer and stalls.

python -m benchmarks.lines.shaper LINE

It does netem's job, which not every kernel has. Each line on its standard input is answered with
the byte counts so far. A number on that line says in how many seconds the next stall begins.
"""

import contextlib
import fcntl
import json
import os
import select
import struct
import sys
import time
from collections import Counter, deque
from dataclasses import dataclass

HOME_DEVICE, HUB_DEVICE = "home", "hub"
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_PACKETS_PER_TURN = 32


@dataclass(frozen=True)
class Line:
    up_mbit: float
    down_mbit: float
    round_trip_s: float
    buffer_s: float
    """How long a full buffer takes to empty."""
    stall_s: float = 0
    stall_every_s: float = 0


LINES = {
    "dsl": Line(1.5, 16, 0.08, buffer_s=0.3),
    "bloated": Line(1, 16, 0.08, buffer_s=4),
    "cable": Line(10, 100, 0.025, buffer_s=0.1),
    "wifi": Line(2.5, 16, 0.08, buffer_s=0.3, stall_s=4, stall_every_s=14),
    "lan": Line(100, 100, 0.001, buffer_s=0.02),
}


class Direction:
    """One direction of a line: a tail-drop buffer, which empties at the rate, and then a delay."""

    def __init__(self, line, mbit):
        self.stall_at = 0.0
        """When one of the stalls begins."""
        self._line = line
        self._bytes_per_s = mbit * 1e6 / 8
        self._buffered = deque()  # when each packet has left the buffer, and its size
        self._buffered_bytes = 0
        self._under_way = deque()  # when each packet arrives, and the packet

    def send(self, packet, now):
        """Take a packet, or drop it if the buffer is full."""
        while self._buffered and self._buffered[0][0] <= now:
            self._buffered_bytes -= self._buffered.popleft()[1]
        if self._buffered_bytes + len(packet) > self._line.buffer_s * self._bytes_per_s:
            return
        turn_at = self._buffered[-1][0] if self._buffered else now
        left_at = self._after_stall(turn_at) + len(packet) / self._bytes_per_s
        self._buffered.append((left_at, len(packet)))
        self._buffered_bytes += len(packet)
        self._under_way.append((left_at + self._line.round_trip_s / 2, packet))

    @property
    def next_arrival(self):
        return self._under_way[0][0] if self._under_way else float("inf")

    def arrived(self, now):
        while self.next_arrival <= now:
            yield self._under_way.popleft()[1]

    def _after_stall(self, moment):
        if not self._line.stall_s:
            return moment
        return moment + max(
            0, self._line.stall_s - (moment - self.stall_at) % self._line.stall_every_s
        )


def server_port(packet):
    """Return the lower port of a TCP packet over IPv4, and 0 for any other packet."""
    if packet[0] >> 4 != 4 or packet[9] != 6:
        return 0
    return min(struct.unpack_from(">HH", packet, (packet[0] & 15) * 4))


def _open_device(name):
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return device


def forward(line):
    """Make the two devices, and carry their packets until standard input ends."""
    home, hub = _open_device(HOME_DEVICE), _open_device(HUB_DEVICE)
    up, down = Direction(line, line.up_mbit), Direction(line, line.down_mbit)
    sent = {"up": Counter(), "down": Counter()}
    ways = [(home, up, hub, sent["up"]), (hub, down, home, sent["down"])]
    while True:
        wait_s = min(1, max(0, min(up.next_arrival, down.next_arrival) - time.monotonic()))
        readable, _, _ = select.select([home, hub, sys.stdin], [], [], wait_s)
        now = time.monotonic()
        for source, direction, target, counts in ways:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_PACKETS_PER_TURN if source in readable else 0):
                    packet = os.read(source, 2048)
                    counts[server_port(packet)] += len(packet)
                    direction.send(packet, now)
            for packet in direction.arrived(now):
                with contextlib.suppress(OSError):  # the device is not up yet
                    os.write(target, packet)
        if sys.stdin in readable:
            if not (order := sys.stdin.readline()):
                return
            if order.strip():
                up.stall_at = down.stall_at = now + float(order)
            print(json.dumps(sent), flush=True)


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.nice(-15)  # a real line does not slow down when the cores are busy
    with contextlib.suppress(KeyboardInterrupt):
        forward(LINES[sys.argv[1]])
