"""Records every packet that one machine of a test's network sends or receives."""

import contextlib
import socket
import struct
from dataclasses import dataclass, field

_ALL_PROTOCOLS, _IPV4, _TCP, _SYN = 0x0003, 0x0800, 6, 0x02
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6


@dataclass
class Stream:
    """One direction of a TCP connection."""

    source: str
    target: str
    first_sequence: int
    segments: list = field(default_factory=list)

    @property
    def data(self):
        """The bytes in order. Those that never arrived, as during a cut, end it."""
        data = bytearray()
        for offset, segment in sorted(self.segments):
            if offset <= len(data):
                data += segment[len(data) - offset :]
        return bytes(data)


class Capture:
    """The kernel keeps the packets until they are asked for, so nothing has to keep up."""

    def __init__(self, network, machine):
        kind = (socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS))
        self._socket = network.socket(machine, *kind)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
        self._socket.setblocking(False)
        self._packets, self._streams, self._by_ends = [], [], {}

    def close(self):
        self._socket.close()

    def streams(self, source=None):
        """Return the bytes of each TCP stream so far, or of those from one IP address."""
        self._read()
        chosen = (stream for stream in self._streams if source in (None, stream.source))
        return [data for stream in chosen if (data := stream.data)]

    def find(self, texts):
        """Return those texts that are in any stream or in any single packet."""
        places = [*self.streams(), *self._packets]
        return {text for text in texts if any(text.encode() in place for place in places)}

    def _read(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                packet, (_, protocol, *_) = self._socket.recvfrom(1 << 17)
                self._packets.append(packet)
                if protocol == _IPV4 and packet[9] == _TCP:
                    self._add_segment(packet)
        _, dropped = struct.unpack(
            "II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8)
        )
        assert dropped == 0, "the capture has lost packets"

    def _add_segment(self, packet):
        source, target = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
        segment = packet[(packet[0] & 15) * 4 : int.from_bytes(packet[2:4])]
        ports, sequence, _, header, flags = struct.unpack_from(">IIIBB", segment)
        stream = self._by_ends.get(ends := (source, target, ports))
        if flags & _SYN and (stream is None or stream.first_sequence != sequence + 1):
            self._by_ends[ends] = Stream(source, target, sequence + 1)
            self._streams.append(self._by_ends[ends])
        elif data := segment[(header >> 4) * 4 :]:
            stream.segments.append(((sequence - stream.first_sequence) % 2**32, data))


def is_tls(data):
    """Return whether a stream is a TLS 1.3 greeting and then only encrypted records."""
    kinds, at = b"", 0
    while at + 5 <= len(data):
        if data[at + 1] != 3:
            return False
        kinds += data[at : at + 1]
        at += 5 + int.from_bytes(data[at + 3 : at + 5])
    return kinds.rstrip(b"\x17") in (b"\x16", b"\x16\x14")
