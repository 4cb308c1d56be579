"""A scripted Hugging Face, with ranges and breaking connections."""

import contextlib
import hashlib

from aiohttp import web
from huggingface_hub import constants, hf_api

from tests.support.engine import ScriptedEngine

BLOCK_BYTES = 64 * 1024


class ScriptedHub(ScriptedEngine):
    def __init__(self, files):
        super().__init__()
        self.files = files
        self.break_after = None
        self.pause_at = None
        self.damage = False
        self.ranges = []
        """Where each download request asked to start."""
        self.sent = 0
        """The bytes of files that it has served."""
        self.ignores_ranges = False
        self.needs_range = False
        self.refusals = []
        """(status, headers) for the next downloads; None serves one as usual."""
        self.listing_refusals = []

    def stand_in(self, monkeypatch):
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)

    def routes(self):
        return [
            web.get("/api/models/org/repo", self.info),
            web.get("/org/repo/resolve/main/{name:.+}", self.file),
        ]

    async def info(self, _):
        if self.listing_refusals:
            return refusal(*self.listing_refusals.pop(0))
        siblings = [{"rfilename": name} for name in self.files]
        return web.json_response({"id": "org/repo", "siblings": siblings})

    async def file(self, request):
        data = self.files[request.match_info["name"]]
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": "0" * 40}
        if request.method == "HEAD":
            return web.Response(body=data, headers=headers)
        asked = "Range" in request.headers and not self.ignores_ranges
        start, end, _ = (request.http_range if asked else slice(None)).indices(len(data))
        self.ranges.append(start)
        if self.refusals and (refused := self.refusals.pop(0)):
            return refusal(*refused)
        if self.needs_range and not asked:
            return refusal(400, {})
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        response = web.StreamResponse(status=206 if asked else 200, headers=headers)
        response.content_length = end - start
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):  # the client may have read enough
            if self.pause_at and start < self.pause_at < end and not self.go.is_set():
                await self.send(response, data[start : self.pause_at])
                await self.pause()
                start = self.pause_at
            end = end if self.break_after is None else min(end, self.break_after)
            await self.send(response, (data[::-1] if self.damage else data)[start:end])
        if self.break_after is not None and request.transport is not None:
            request.transport.close()
        return response

    async def send(self, response, data):
        for at in range(0, len(data), BLOCK_BYTES):
            self.sent += len(block := data[at : at + BLOCK_BYTES])
            await response.write(block)


def refusal(status, headers):
    return web.Response(status=status, headers=headers)
