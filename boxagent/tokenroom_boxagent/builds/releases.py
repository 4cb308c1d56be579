"""Reads the list of llama.cpp's releases, which has the form of GitHub's API."""

import asyncio
import http.client
import re
import urllib.error
import urllib.request
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.hardware.machine import Machine
from tokenroom_boxagent.system.threads import run_with_progress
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
        """The build, and for CUDA its runtime. Empty unless the release has all of that."""
        system = {"Linux": "ubuntu", "Darwin": "macos"}.get(machine.system)
        start = re.escape(f"llama-{self.tag_name}-bin-{system}")
        pattern = rf"{start}{_NAME_PARTS.get(variant, '')}-{re.escape(machine.arch)}\.tar\.gz"
        by_name = {asset.name: asset for asset in self.assets}
        for name in sorted(filter(re.compile(pattern).fullmatch, by_name)):
            names = [name, f"cudart-{name}"] if variant.backend == "cuda" else [name]
            if all(needed in by_name for needed in names):
                return [by_name[needed] for needed in names]
        return []


class ReleaseList:
    def __init__(self, url: str, patience_s: float) -> None:
        self._url = url.rstrip("/")
        self._patience_s = patience_s

    async def release(self, tag: str) -> Release:
        release = await self._get(f"/tags/{tag}", TypeAdapter(Release), f"release {tag}")
        if release.tag_name != tag:
            raise SetupError(f"{display_url(self._url)} sent another release than {tag}")
        return release

    async def newest(self, machine: Machine, variants: list[Variant]) -> str:
        """The newest tag with one of these variants. `/latest` names a release without builds."""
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

    async def _get(self, route: str, form: TypeAdapter[T], what: str) -> T:
        place = display_url(self._url)

        def read(_: object) -> T:
            headers = {"Accept": "application/vnd.github+json"}
            try:
                with open_url(self._url + route, headers, self._patience_s) as response:
                    return form.validate_json(response.read(_MOST_LIST_BYTES))
            except ValidationError:
                raise SetupError(f"{place} does not list releases as GitHub does") from None
            except NETWORK_ERRORS as error:
                if getattr(error, "code", None) == HTTPStatus.NOT_FOUND:
                    raise SetupError(f"{place} has no {what}") from None
                raise SetupError(f"{place} cannot be read: {network_reason(error)}") from None

        try:
            async with asyncio.timeout(self._patience_s):  # a name lookup has no timeout of its own
                return await run_with_progress(read, lambda *_: None)
        except TimeoutError:
            raise SetupError(f"{place} cannot be read: timed out") from None


def open_url(url: str, headers: dict[str, str], timeout_s: float) -> Any:
    """Follows redirects, and uses the proxy variables for all but local hosts."""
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
