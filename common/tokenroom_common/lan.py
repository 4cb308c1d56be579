"""Finds this machine's LANs, and broadcasts and listens on them. It is IPv4 only, as is WoL."""

import contextlib
import re
import socket
from ipaddress import IPv4Interface, ip_address
from typing import NamedTuple

ANNOUNCE_PORT = 8444
"""The UDP port on which a box tells its LAN that it is about to sleep."""
WAKE_PORT = 9

_ANNOUNCEMENT = b"tokenroom sleep 1 "
_MAC_BYTES = 6
_ANY_FAR_ADDRESS = ("192.0.2.1", 9)


class NetworkCard(NamedTuple):
    name: str
    address: IPv4Interface
    mac: bytes

    @property
    def broadcast_address(self) -> str:
        return str(self.address.network.broadcast_address)


def network_cards() -> list[NetworkCard]:
    """Return the cards that are on a LAN. Loopback and VPNs have no hardware address."""
    import psutil

    try:
        interfaces = psutil.net_if_addrs()
    except OSError:  # a sandbox may forbid it, and another box's sleep must not end this process
        return []
    cards = []
    for name, addresses in interfaces.items():
        links = [a.address for a in addresses if a.family == psutil.AF_LINK]
        mac = bytes.fromhex(re.sub("[:-]", "", links[0])) if links else b""
        if len(mac) == _MAC_BYTES and any(mac):
            own = [a for a in addresses if a.family == socket.AF_INET and a.netmask]
            found = [IPv4Interface(f"{a.address}/{a.netmask}") for a in own]
            cards += [NetworkCard(name, a, mac) for a in found if a.network.num_addresses > 2]
    return cards


def cards_that_wake() -> list[NetworkCard]:
    """Return the card of the default route, or else all. Docker's, for one, wakes nothing."""
    cards = network_cards()
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect(_ANY_FAR_ADDRESS)  # this sends nothing
        return [c for c in cards if str(c.address.ip) == probe.getsockname()[0]] or cards
    return cards


def is_this_machine(host: str) -> bool:
    """Return whether a name or an address leads here. It blocks while a name is looked up."""
    with contextlib.suppress(OSError):
        for family, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address[0], WAKE_PORT))  # this sends nothing
                if probe.getsockname()[0] == address[0] or ip_address(address[0]).is_loopback:
                    return True
    return False


def announce(card: NetworkCard, sleep_id: str) -> None:
    _broadcast(card, _ANNOUNCEMENT + sleep_id.encode() + card.mac, ANNOUNCE_PORT)


def announced_mac(datagram: bytes, sleep_id: str) -> bytes | None:
    """Return the hardware address in a datagram, if it announces this sleep."""
    head, mac = datagram[:-_MAC_BYTES], datagram[-_MAC_BYTES:]
    return mac if head == _ANNOUNCEMENT + sleep_id.encode() else None


def send_magic_packet(card: NetworkCard, mac: bytes) -> None:
    _broadcast(card, b"\xff" * 6 + mac * 16, WAKE_PORT)


def listen_for_announcements(card: NetworkCard) -> socket.socket:
    """Return a socket that gets only one LAN's broadcasts. Several processes may have one."""
    listener = socket.socket(type=socket.SOCK_DGRAM)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((card.broadcast_address, ANNOUNCE_PORT))
    except OSError:
        listener.close()
        raise
    return listener


def _broadcast(card: NetworkCard, datagram: bytes, port: int) -> None:
    """Send a datagram. It may get lost in any case, so callers repeat it."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.bind((str(card.address.ip), 0))
        sender.sendto(datagram, (card.broadcast_address, port))
