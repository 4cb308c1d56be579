"""Tells local host names and IP addresses from remote ones."""

import functools
import ipaddress


@functools.lru_cache(maxsize=16)  # a gateway without API keys calls this for every request
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


def is_local(host: str) -> bool:
    """Return whether the host is on the local network, and so never reached through a proxy."""
    try:
        return not ipaddress.ip_address(host.strip("[]")).is_global
    except ValueError:
        return is_loopback(host) or "." not in host or host.lower().endswith(".local")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"
