"""A stand-in for GitHub's release API on loopback, with switches for what goes wrong there.

    with Releases() as releases:
        releases.add("b1", {asset_name("b1"): archive})
        environment = {"TOKENROOM_LLAMA_RELEASES": releases.url}

It serves from a thread, so plain tests, async tests and other processes can all call it.
"""

import asyncio
import hashlib
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

API = "/repos/ggml-org/llama.cpp/releases"
CHUNK_BYTES = 1 << 20


def asset_name(tag, variant="ubuntu-x64"):
    """Return the name that llama.cpp gives to one build of a release."""
    return f"llama-{tag}-bin-{variant}.tar.gz"


@dataclass(frozen=True)
class Asset:
    content: bytes
    sha256: str


@dataclass(frozen=True)
class Request:
    path: str
    headers: dict[str, str]
    """With names in lower case."""


@dataclass(frozen=True)
class Download:
    name: str
    start: int
    """The first byte that was asked for. It is above 0 when a download resumes."""


class Releases:
    """The switches are attributes, and can be set at any time."""

    def __init__(self):
        self.wrong_digest = False
        self.no_digest = False
        self.rate_limited = False
        """The API refuses, while downloads still work, as on GitHub."""
        self.rate_limit_reset = int(time.time()) + 3600
        self.silent = False
        """Requests are accepted and never answered."""
        self.requests: list[Request] = []
        self.downloads: list[Download] = []
        self._releases: dict[str, dict[str, Asset]] = {}
        self._cut_after = None
        self._cut_always = False

    def add(self, tag, assets=None):
        """Publish a release, or add to one. `assets` maps file names to bytes or to paths.

        The release that was published last is the newest.
        """
        release = dict(self._releases.get(tag, {}))
        for name, source in (assets or {}).items():
            content = source.read_bytes() if isinstance(source, Path) else source
            release[name] = Asset(content, hashlib.sha256(content).hexdigest())
        self._releases = self._releases | {tag: release}  # the server's thread may be reading

    def cut_after(self, count, *, always=False):
        """Drop the connection of the next download after `count` bytes, or of every download.

        A count of None turns this off.
        """
        self._cut_after, self._cut_always = count, always

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self._origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = self._origin + API
        self._closing = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()

    async def _serve(self, listener):
        app = web.Application(middlewares=[self._record_and_refuse])
        app.router.add_get(API, self._list)
        app.router.add_get(API + "/latest", self._latest)
        app.router.add_get(API + "/tags/{tag}", self._tagged)
        app.router.add_get("/download/{tag}/{name}", self._redirect)
        app.router.add_get("/storage/{tag}/{name}", self._download)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.to_thread(self._closing.wait)
        await runner.cleanup()

    @web.middleware
    async def _record_and_refuse(self, request, handler):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(Request(request.path, headers))
        if self.silent:
            await asyncio.Event().wait()
        if self.rate_limited and request.path.startswith(API):
            limits = {"limit": 60, "used": 60, "remaining": 0, "reset": self.rate_limit_reset}
            return web.json_response(
                {"message": "API rate limit exceeded for 127.0.0.1."},
                status=403,
                headers={f"x-ratelimit-{name}": str(value) for name, value in limits.items()},
            )
        return await handler(request)

    async def _list(self, request):
        newest_first = list(reversed(self._releases))[: int(request.query.get("per_page", 30))]
        return web.json_response([self._describe(tag) for tag in newest_first])

    async def _latest(self, _):
        return self._release(next(reversed(self._releases), None))

    async def _tagged(self, request):
        return self._release(request.match_info["tag"])

    def _release(self, tag):
        if tag not in self._releases:
            return web.json_response({"message": "Not Found", "status": "404"}, status=404)
        return web.json_response(self._describe(tag))

    def _describe(self, tag):
        assets = [
            {
                "name": name,
                "size": len(asset.content),
                "digest": self._digest(asset),
                "state": "uploaded",
                "browser_download_url": f"{self._origin}/download/{tag}/{name}",
            }
            for name, asset in self._releases[tag].items()
        ]
        return {"tag_name": tag, "name": tag, "draft": False, "prerelease": False, "assets": assets}

    def _digest(self, asset):
        if self.no_digest:
            return None  # as for files that were uploaded before GitHub computed digests
        return f"sha256:{asset.sha256[::-1] if self.wrong_digest else asset.sha256}"

    async def _redirect(self, request):
        raise web.HTTPFound(self._origin + request.path.replace("/download/", "/storage/", 1))

    async def _download(self, request):
        name = request.match_info["name"]
        asset = self._releases.get(request.match_info["tag"], {}).get(name)
        if asset is None:
            raise web.HTTPNotFound
        size = len(asset.content)
        start, stop, _ = request.http_range.indices(size)
        response = web.StreamResponse(headers={"Accept-Ranges": "bytes"})
        response.content_length = stop - start
        if "Range" in request.headers:
            if start >= size:
                raise web.HTTPRequestRangeNotSatisfiable(
                    headers={"Content-Range": f"bytes */{size}"}
                )
            response.set_status(206)
            response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        await response.prepare(request)
        if request.method == "HEAD":
            return response

        self.downloads.append(Download(name, start))
        body = memoryview(asset.content)[start:stop][: self._cut_after]
        if not self._cut_always:
            self._cut_after = None
        for offset in range(0, len(body), CHUNK_BYTES):
            await response.write(body[offset : offset + CHUNK_BYTES])
        if len(body) < stop - start:
            request.transport.close()
        return response
