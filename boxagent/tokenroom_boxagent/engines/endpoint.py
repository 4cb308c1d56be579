"""HTTP to one engine. Its failures become our errors here."""

import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
import orjson

from tokenroom_boxagent.engines import engine_errors, local_http
from tokenroom_boxagent.engines.engine_errors import EngineCrashError, EngineDownError
from tokenroom_boxagent.engines.engine_kinds import EngineKind
from tokenroom_boxagent.engines.local_http import Take, Whole
from tokenroom_common.hostnames import is_local
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol import json_text
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

Query = dict[str, str] | None


class Endpoint:
    """Open it with `async with`."""

    def __init__(self, url: str, api_key: str | None, limits: Limits) -> None:
        parts = urlsplit(url)
        self.limits = limits
        self._poster: local_http.Poster | None = None
        self.point_at(url)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            # llama-server closes a connection after each stream while promising to keep it.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None, connect=limits.list_timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=not is_local(parts.hostname or ""),
        )

    def point_at(self, url: str) -> None:
        """Sends later requests to this address. After the first, only the port may differ."""
        parts = urlsplit(url)
        self.url = url.rstrip("/")
        self.name = parts.netloc.rpartition("@")[2]
        """Host and port, safe to show."""
        self._path = parts.path.rstrip("/")
        if self._poster is not None:
            self._poster.close()
        if parts.scheme == "http" and is_local(host := parts.hostname or ""):
            self._poster = local_http.Poster(host, parts.port or 80, self.limits)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._poster is not None:
            self._poster.close()
        await self._session.close()

    async def get(self, path: str, *, needs_key: bool = False, query: Query = None) -> Any:
        """The JSON at this path, or None if the engine has no such thing for us."""
        return _json(await self.get_bytes(path, needs_key=needs_key, query=query))

    async def get_bytes(self, path: str, *, needs_key: bool = False, query: Query = None) -> bytes:
        timeout = aiohttp.ClientTimeout(total=self.limits.list_timeout_s)
        async with self.request("GET", path, params=query, timeout=timeout) as response:
            if needs_key and response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise SetupError(
                    f"The engine at {self.name} refused the key. Set TOKENROOM_ENGINE_API_KEY."
                )
            if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
                raise EngineDownError(f"The engine at {self.name} is still starting.")
            return await self.read(response) if response.ok else b""

    async def post(self, path: str, body: object, *, optional: bool = False) -> Any:
        """Raises with the engine's own words if it refuses. An `optional` answer may be None."""
        wait_s = self.limits.list_timeout_s if optional else self.limits.engine_start_s
        timeout = aiohttp.ClientTimeout(total=wait_s)
        async with self.request("POST", path, body, timeout=timeout) as response:
            data = await self.read(response)
        if not response.ok and not optional:
            raise engine_errors.refusal(response.status, data)
        return _json(data) if response.ok else None

    async def stream(
        self, path: str, body: object, take: Take, query: Query, kind: EngineKind
    ) -> Whole | None:
        """Posts, and hands a streamed answer to `take`. Cancelling closes the connection."""
        if self._poster is not None:
            request = self._post_bytes(path, body, query, kind.headers)
            try:
                return await self._poster.post(request, take, reuse=kind.keeps_connections)
            except OSError as error:
                raise EngineDownError(self._no_answer(plain_reason(error))) from error
            except local_http.BrokenAnswerError:
                raise EngineCrashError(self._no_answer("the connection broke")) from None
        async with self.request("POST", path, body, params=query, headers=kind.headers) as response:
            if not local_http.is_stream(response.status, response.content_type):
                return Whole(response.status, await self.read(response))
            async for data in response.content.iter_any():
                if take(data):
                    break
        return None

    def _post_bytes(self, path: str, body: object, query: Query, headers: dict[str, str]) -> bytes:
        data = orjson.dumps(body)
        target = quote(self._path + path, safe="/%:@")
        lines = [f"POST {target}{'?' + urlencode(query) if query else ''} HTTP/1.1"]
        lines += [f"Host: {self.name}", "Content-Type: application/json"]
        lines += [f"{name}: {value}" for name, value in (self._headers | headers).items()]
        return "\r\n".join([*lines, f"Content-Length: {len(data)}", "", ""]).encode() + data

    def _no_answer(self, reason: str) -> str:
        return f"The engine at {self.name} does not answer: {reason}."

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, body: object = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block closes the connection, which is what stops an engine."""
        if body is not None:
            options["data"] = orjson.dumps(body)
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        try:
            async with self._session.request(
                method, self.url + path, allow_redirects=False, **options
            ) as response:
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            reason = plain_reason(error) if isinstance(error, OSError) else "the connection broke"
            reached = not isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
            kind = EngineCrashError if reached else EngineDownError
            raise kind(self._no_answer(reason)) from error

    async def read(self, response: aiohttp.ClientResponse) -> bytes:
        """The body, cut off at the frame limit."""
        body = bytearray()
        async for data in response.content.iter_any():
            body += data
            if len(body) > self.limits.frame_bytes:
                break
        return bytes(body)


def _json(data: bytes) -> Any:
    try:
        return json_text.parse(data)
    except ValueError:
        return None
