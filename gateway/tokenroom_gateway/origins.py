"""Reads the allowed origins in the forms that people write for Ollama's OLLAMA_ORIGINS."""

import re
from collections.abc import Iterable

from tokenroom_common.hostnames import is_loopback
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten

_ORIGIN = re.compile(
    r"(?:(?P<scheme>\*|[a-z][a-z0-9+.-]*\*?)://)?"
    r"(?P<host>\[[0-9a-f:.]+\]\*?|[\w.*+-]*)"
    r"(?::(?P<port>\*|[0-9]{1,5}|[0-9]{1,4}\*))?"
    r"(?P<path>/.*)?"
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_ANY_SCHEME = "[a-z0-9+.-]*"
_ANY_PORT = "(?::[0-9]+)?"
# With these two bounds, no Origin header can make a match slow.
_MOST_HOST_WILDCARDS = 2
_SHORT_ENOUGH = "(?=.{1,300}$)"


def origin_pattern(entries: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that fully matches each allowed Origin header, and no other."""
    choices = "|".join(map(_pattern_of, sorted(filter(None, entries)))) or "(?!)"
    return re.compile(f"(?i){_SHORT_ENOUGH}(?:{choices})")


def _pattern_of(entry: str) -> str:
    text = entry.strip().strip("\"'").lower()  # a service file or Windows may leave the quotes in
    if text in ("*", "null"):
        return ".*" if text == "*" else text
    parts = _ORIGIN.fullmatch(text + "//" if text.endswith(":") else text)
    if parts is None:
        raise _unusable(entry, "is not an origin")
    scheme, host, port, path = parts.group("scheme", "host", "port", "path")
    if path and path.strip("/*"):
        raise _unusable(entry, "has a path, but browsers name only a page's site")
    if not host and scheme in (None, *_DEFAULT_PORTS):
        raise _unusable(entry, "has no host")
    if host.count("*") > _MOST_HOST_WILDCARDS:
        raise _unusable(entry, f"has more than {_MOST_HOST_WILDCARDS} wildcards in its host")
    if port and port.isdecimal() and not 0 < int(port) < 2**16:
        raise _unusable(entry, "has a port that does not exist")
    try:
        host = host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        raise _unusable(entry, "has an invalid host name") from None
    if port is None and (host.endswith("*") or (scheme is None and is_loopback(host))):
        port = "*"
    return "|".join(
        f"{_with_wildcards(name, _ANY_SCHEME)}://{_host_pattern(host)}{_port_pattern(name, port)}"
        for name in ([scheme] if scheme else _DEFAULT_PORTS)
    )


def _host_pattern(host: str) -> str:
    """Return the pattern for a host. No wildcard lets in a site that only begins like it."""
    if re.fullmatch(r"[0-9]+\.[0-9.*]*", host):
        return _with_wildcards(host, "[0-9.]*")  # 192.168.* is not 192.168.example.org
    name = host.removesuffix("*")
    if is_loopback(name) or name.endswith("]") or re.search(r"\.[a-z]+$", name):
        host = name  # after a whole name, the wildcard stands for the port
    if re.match(r"\*[a-z0-9-]+\.", host):
        return r"(?:[\w.-]+\.)?" + _with_wildcards(host[1:], r"[\w.-]*")
    return r"(?:[\w.+-]*|\[[0-9a-f:.]+\])" if host == "*" else _with_wildcards(host, r"[\w.+-]*")


def _port_pattern(scheme: str, port: str | None) -> str:
    if port is None or port == "*":
        return _ANY_PORT if port else ""
    # Browsers leave out a scheme's default port.
    optional = "?" if port == _DEFAULT_PORTS.get(scheme) else ""
    return f"(?::{_with_wildcards(port, '[0-9]*')}){optional}"


def _with_wildcards(text: str, wildcard: str) -> str:
    return wildcard.join(map(re.escape, text.split("*")))


def _unusable(entry: str, reason: str) -> SetupError:
    return SetupError(
        f"{shorten(entry)!r} in TOKENROOM_ALLOWED_ORIGINS {reason}. Write origins such as "
        "https://chat.example.org, http://localhost:* or chrome-extension://*, with commas between."
    )
