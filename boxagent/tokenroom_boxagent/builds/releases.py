"""Reads the list of llama.cpp's releases from GitHub's API, or from a mirror of it."""

import asyncio
import http.client
import re
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.hardware.machine import Machine
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common.dial import display_url
from tokenroom_common.hostnames import is_local
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.commands import TAG_PATTERN
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.text import shorten

T = TypeVar("T")

NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)

_MOST_LIST_BYTES = 16 * MIB
_RECENT_RELEASES = 10
_VERSION = r"(?:\.\d+)*"
_NAME_PARTS = {
    Variant.CUDA_13: rf"-cuda-13{_VERSION}",
    Variant.CUDA_12: rf"-cuda-12{_VERSION}",
    Variant.ROCM: rf"-rocm-\d+{_VERSION}",
    Variant.VULKAN: "-vulkan",
}


class Asset(BaseModel):
    name: str
    size: NonNegativeInt
    browser_download_url: str
    digest: str | None = None


class Release(BaseModel):
    tag_name: str
    assets: list[Asset] = []

    def assets_for(self, machine: Machine, variant: Variant) -> list[Asset]:
        """Return the build's archive, and for CUDA also its runtime's. Empty if one is missing."""
        system = {"Linux": "ubuntu", "Darwin": "macos"}.get(machine.system)
        start = re.escape(f"llama-{self.tag_name}-bin-{system}")
        pattern = rf"{start}{_NAME_PARTS.get(variant, '')}-{re.escape(machine.arch)}\.tar\.gz"
        by_name = {asset.name: asset for asset in self.assets}
        for name in sorted(filter(re.compile(pattern).fullmatch, by_name)):
            names = [name, f"cudart-{name}"] if variant.backend == "cuda" else [name]
            if all(needed in by_name for needed in names):
                return [by_name[needed] for needed in names]
        return []


@dataclass
class ReleaseList:
    url: str | None
    """None if the user has turned releases off."""
    timeout_s: float
    _releases: dict[str, Release] = field(default_factory=dict)

    async def release(self, tag: str) -> Release:
        if tag not in self._releases:
            release = await self._get(f"/tags/{tag}", TypeAdapter(Release), f"release {tag}")
            if release.tag_name != tag:
                raise SetupError(f"{display_url(self._base_url())} sent another release than {tag}")
            self._releases[tag] = release
        return self._releases[tag]

    async def newest(self, machine: Machine, variants: list[Variant]) -> str:
        """Return the newest tag with one of these variants. GitHub's `/latest` may have none."""
        query = f"?per_page={_RECENT_RELEASES}"
        tags = [
            release.tag_name
            for release in await self._get(query, TypeAdapter(list[Release]), "releases")
            if re.fullmatch(TAG_PATTERN, release.tag_name)
            and any(release.assets_for(machine, variant) for variant in variants)
        ]
        if not tags:
            raise SetupError("none of llama.cpp's latest releases has a build for this machine")
        return max(tags, key=lambda tag: int(tag[1:]))

    def _base_url(self) -> str:
        if self.url is None:
            raise SetupError("TOKENROOM_LLAMA_RELEASES is off")
        return self.url.rstrip("/")

    async def _get(self, route: str, schema: TypeAdapter[T], what: str) -> T:
        url, site = self._base_url() + route, display_url(self._base_url())

        def read() -> T:
            headers = {"Accept": "application/vnd.github+json"}
            try:
                with open_url(url, headers, self.timeout_s) as response:
                    return schema.validate_json(response.read(_MOST_LIST_BYTES))
            except ValidationError:
                raise SetupError(f"{site} does not list releases as GitHub does") from None
            except NETWORK_ERRORS as error:
                if getattr(error, "code", None) == HTTPStatus.NOT_FOUND:
                    raise SetupError(f"{site} has no {what}") from None
                raise SetupError(f"{site} cannot be read: {network_reason(error)}") from None

        try:
            async with asyncio.timeout(self.timeout_s):  # a name lookup has no timeout of its own
                return await run_in_thread(read)
        except TimeoutError:
            raise SetupError(f"{site} cannot be read: timed out") from None


def open_url(url: str, headers: dict[str, str], timeout_s: float) -> Any:
    """Send a GET request. It follows redirects, and uses a proxy for all but local hosts."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError("not an HTTP address")
    proxies = urllib.request.ProxyHandler({} if is_local(parts.hostname or "") else None)
    request = urllib.request.Request(url, headers=headers | {"User-Agent": "tokenroom"})
    return urllib.request.build_opener(proxies).open(request, timeout=timeout_s)


def network_reason(error: BaseException) -> str:
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        is_spent = error.headers.get("x-ratelimit-remaining") == "0"
        if is_spent or error.code == HTTPStatus.TOO_MANY_REQUESTS:
            return "its rate limit is used up for now"
        return f"HTTP {error.code}"
    if isinstance(error, urllib.error.URLError) and isinstance(error.reason, BaseException):
        error = error.reason
    return shorten(plain_reason(error))
