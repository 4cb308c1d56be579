"""Checks who may use the HTTP routes, by API key and by the site that a request comes from."""

import hmac
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from tokenroom_common.hostnames import is_loopback
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.keys import ApiKey, KeyStore
from tokenroom_gateway.origins import origin_pattern
from tokenroom_protocol.errors import ForbiddenError
from tokenroom_protocol.text import shorten


@dataclass(frozen=True)
class Access:
    keys: KeyStore
    api_key: str | None = field(default=None, repr=False)
    hosts: frozenset[str] | None = frozenset()
    """The host names, besides loopback's, under which a keyless server answers. None means any."""
    origins: frozenset[str] = frozenset()
    """The other sites whose pages may call it, as the operator wrote them."""

    @cached_property
    def allowed_origins(self) -> re.Pattern[str]:
        """The pattern of `origins`. Raises SetupError for an entry that cannot work."""
        return origin_pattern(self.origins)

    @property
    def needs_key(self) -> bool:
        return self.api_key is not None or self.keys.in_use

    def check_site(self, headers: Headers) -> None:
        """Refuse foreign hosts and origins. Without keys, any web page could use the server."""
        host = headers.get("host", "localhost")
        name = _host_name(host)
        if self.hosts is not None and not is_loopback(name) and name not in self.hosts:
            raise ForbiddenError(
                f"This server has no API key, so it does not answer as {shorten(name)!r}. "
                "Set WRAPPER_API_KEY, or add the name to TOKENROOM_ALLOWED_HOSTS."
            )
        if "origin" not in headers:
            return
        origin, own = headers["origin"], (f"http://{host}", f"https://{host}")
        if origin not in own and not self.allowed_origins.fullmatch(origin):
            raise ForbiddenError(
                f"This server has no API key, so pages from {shorten(origin)!r} may not use it. "
                "Add the origin to TOKENROOM_ALLOWED_ORIGINS."
            )

    def check_key(self, headers: Headers) -> ApiKey | None:
        """Return the request's named key, or None for WRAPPER_API_KEY or where none is needed."""
        if not self.needs_key:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Some tools send both, with a placeholder in one.
        for text in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Header text is decoded as Latin-1, so this gives back the bytes that were sent.
            secret = text.strip().encode("latin-1")
            if self.api_key is not None and hmac.compare_digest(secret, self.api_key.encode()):
                return None
            if secret and (key := self.keys.find(secret)):
                return key
        raise HttpError(
            401,
            "invalid_api_key",
            "The API key is missing or wrong. Send WRAPPER_API_KEY, or a key from "
            "`tokenroom keys add`, as a Bearer token or in x-api-key.",
        )


def is_own_page(headers: Headers) -> bool:
    """Return False for a request from another origin's page, even on another port of this host."""
    if (site := headers.get("sec-fetch-site")) is not None:
        return site in ("same-origin", "none")
    # Over plain HTTP, browsers send that header only to loopback.
    host = headers.get("host", "localhost")
    return headers.get("origin") in (None, f"http://{host}", f"https://{host}")


def scheme_of(request: Request) -> str:
    """Return the scheme that the browser sees. uvicorn itself believes only a proxy on loopback."""
    headers = request.headers
    hints = (request.scope["scheme"], headers.get("x-forwarded-proto"), headers.get("origin"))
    return "https" if any(hint and hint.startswith("https") for hint in hints) else "http"


@lru_cache(maxsize=16)
def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host
