"""Tells local addresses from remote ones, and says why a connection failed."""

import functools
import ipaddress
import os
import socket
import ssl


@functools.lru_cache(maxsize=16)  # a keyless server asks for every request
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


def is_local(host: str) -> bool:
    """Whether traffic to this host stays in the house, and so never goes through a proxy."""
    try:
        return not ipaddress.ip_address(host.strip("[]")).is_global
    except ValueError:
        return is_loopback(host) or "." not in host or host.lower().endswith(".local")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"


def plain_reason(error: BaseException) -> str:
    """A network or file error without its numbers, such as "connection refused"."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, socket.gaierror):
        return "unknown host name"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno).lower()
    return str(error) or type(error).__name__
