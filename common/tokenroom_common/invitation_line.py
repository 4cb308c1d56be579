"""The line with which a machine enters a room, and the addresses that it leads to."""

import re
from collections.abc import Sequence
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from tokenroom_common import pasted_lines, setting_sources, storage, ways
from tokenroom_common.dial import display_url
from tokenroom_common.hostnames import is_local, is_loopback
from tokenroom_common.settings import PublicKey, RelayUrl, RoomSettings, SingleLine
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.members import Rights

_KIND = pasted_lines.Kind("tokenroom", (1, 2), "an invitation", "`tokenroom invite`", 1)


class InvitationLine(BaseModel):
    """Version 1 has the shared token. Version 2 has a secret, to be traded for a member's token."""

    urls: Annotated[list[RelayUrl], Field(min_length=1)]
    token: SingleLine | None = None
    secret: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{16,64}$")] | None = None
    ask_only: bool | None = None
    """Only for the advice that `join` gives. The relay has the rights."""
    keys: list[PublicKey]
    operator: PublicKey | None = None
    """The operator's private key, which has the same form as a public one."""

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if (self.token is None) == (self.secret is None):
            raise ValueError("should have a token or a secret")
        return self

    @classmethod
    def for_member(
        cls,
        urls: list[str],
        keys: list[str],
        secret: str,
        rights: Rights,
        operator: str | None = None,
    ) -> Self:
        ask_only = rights is Rights.ASK or None
        return cls(urls=urls, secret=secret, ask_only=ask_only, keys=keys, operator=operator)

    @classmethod
    def parse(cls, pasted: str) -> Self:
        return pasted_lines.parse(pasted, _KIND, cls)

    @property
    def text(self) -> str:
        return pasted_lines.write(_KIND, 2 if self.secret else 1, self)


def keys_for_others(configured: Sequence[str], own: OperatorKey | None) -> list[str]:
    """Return the public keys whose orders an invited machine should obey."""
    return list(configured) or ([own.public] if own else [])


def urls_for_others(settings: RoomSettings) -> list[str]:
    """Return the relay's addresses as another machine needs them, without any token."""
    urls = [url.replace(f"?{urlsplit(url).query}", "") for url in settings.relay_urls]
    try:
        hosted = setting_sources.read_room(settings.home)
    except storage.DamagedFileError:  # loading the settings reports it
        return urls
    return (hosted.get("rvs_url") == urls and hosted.get("public_urls")) or urls


def with_addresses(urls: list[str], addresses: Sequence[str]) -> list[str]:
    """Return an invitation's URLs, or raise SetupError. Any `addresses` replace the near ones."""
    if addresses:
        far = [url for url in urls if ways.is_far(url)]
        urls = [*(_with_address(address, urls[0]) for address in addresses), *far]
    try:
        return TypeAdapter(list[RelayUrl]).validate_python(urls)
    except ValidationError:
        raise SetupError("An --address is a host, HOST:PORT or wss://HOST:PORT.") from None


def _with_address(address: str, url: str) -> str:
    """Return the relay's URL with another host. It keeps its pin, and by default its port."""
    if "://" in address:
        return address
    parts = urlsplit(url)._replace(path="") if ways.is_far(url) else urlsplit(url)
    host = f"[{address}]" if address.count(":") > 1 and "[" not in address else address
    has_port = re.search(r":\d+$", host) or parts.port is None
    return parts._replace(netloc=host if has_port else f"{host}:{parts.port}").geturl()


def where_it_leads(urls: list[str], *, is_chosen: bool) -> list[str]:
    """Return a sentence on where an invitation leads, and advice if few machines can get there."""
    near = ", ".join(display_url(url) for url in urls if not ways.is_far(url))
    if far := ", ".join(display_url(url) for url in urls if ways.is_far(url)):
        if near:
            return [f"It leads to {near} at home, and from elsewhere to the forwarder at {far}."]
        return [
            f"It leads only to the forwarder at {far}.",
            "To keep traffic at home on the LAN, start the hub with --relay-host 0.0.0.0.",
        ]
    said = [f"It leads to {near}; --address changes that."]
    hosts = [urlsplit(url).hostname or "" for url in urls]
    if all(map(is_loopback, hosts)):
        said += ["Only this machine can reach that. For others, start with --relay-host 0.0.0.0."]
    elif not is_chosen and all(map(is_local, hosts)):
        # Containers and many rented servers do not know their public address.
        said += ["That is private. For a machine on another network, give the public --address."]
    return said
