"""Opens the roles' listening sockets. They are bound first, so a busy port fails at once."""

import errno
import ipaddress
import socket

import psutil

from tokenroom_cli.settings import Settings
from tokenroom_common.hostnames import host_and_port, is_loopback
from tokenroom_common.os_errors import plain_reason
from tokenroom_gateway.keys import KeyStore
from tokenroom_protocol.errors import SetupError

MOST_ADDRESSES = 4
"""In an invitation or a forwarder's line. Each that is unreachable costs time."""
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_VIRTUAL_INTERFACES = ("docker", "br-", "veth", "virbr")


class PortInUseError(SetupError):
    """Another program listens on the port."""


def bind(host: str, port: int, role: str, flag: str) -> socket.socket:
    """Return a listening socket. `role` and `flag` appear in the error messages."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError, UnicodeError) as error:
        address = host_and_port(host, port)
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PortInUseError(
                f"The {role} cannot listen on {address}: the port is in use. "
                f"Stop the program that has it, or choose another with {flag}."
            ) from None
        known = isinstance(error, OSError) and (error.errno or 0) > 0
        raise SetupError(
            f"The {role} cannot listen on {address}: "
            f"{plain_reason(error) if known else 'unknown host name'}. "
            "Give an address of this machine, or 0.0.0.0 for all, and a port above 1023."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def bind_http(settings: Settings, host: str, port: int, role: str, flag: str) -> socket.socket:
    """Bind an HTTP port. Refuse to serve other machines without an API key, unless allowed."""
    has_keys = KeyStore(settings.home).in_use or settings.wrapper_api_key
    if not (is_loopback(host) or has_keys or settings.allow_keyless):
        raise SetupError(
            f"On {host}, anyone who reaches the {role} could use the cluster. "
            "Set WRAPPER_API_KEY, make a key with `tokenroom keys add NAME`, "
            "or pass --allow-keyless."
        )
    return bind(host, port, role, flag)


def reachable_addresses(listener: socket.socket) -> list[str]:
    """Return the addresses at which other machines could reach a listener."""
    host = listener.getsockname()[0]
    if host in _LOOPBACK_FOR:
        return own_addresses(listener.family)
    return [] if is_loopback(host) else [host]


def own_addresses(family: socket.AddressFamily) -> list[str]:
    """Return the addresses at which others could reach this machine, public ones first."""
    found = [
        ipaddress.ip_address(entry.address.partition("%")[0])
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and not interface.startswith(_VIRTUAL_INTERFACES)
    ]
    usable = [address for address in found if not (address.is_loopback or address.is_link_local)]
    return [str(address) for address in sorted(usable, key=lambda address: not address.is_global)]


def local_url(scheme: str, listener: socket.socket) -> str:
    return f"{scheme}://{local_address(*listener.getsockname()[:2])}"


def local_address(host: str, port: int) -> str:
    """Return the address at which a program on this machine reaches a listener."""
    return host_and_port(local_host(host), port)


def local_host(host: str) -> str:
    return _LOOPBACK_FOR.get(host, host)
