"""Sends HTTP requests to one engine, and turns the network's failures into our errors."""

import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import orjson

from tokenroom_boxagent.engines import local_http
from tokenroom_boxagent.engines.engine_errors import EngineCrashError, EngineDownError, refusal
from tokenroom_boxagent.engines.engine_kinds import EngineKind
from tokenroom_boxagent.engines.local_http import OnData, Response
from tokenroom_boxagent.engines.vendors import vendor_at
from tokenroom_boxagent.output.json_path import parse_or_none
from tokenroom_common.hostnames import host_and_port, is_local, is_loopback
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

_BROKE = "the connection broke"
KEY_ADVICE = "Set TOKENROOM_ENGINE_API_KEY."


def address_of(url: str) -> str:
    """Return a URL's host, port and path, the same however this machine is spelled in it."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if is_loopback(host) or host == "0.0.0.0":
        host = "127.0.0.1"
    return host_and_port(host, parts.port or (443 if parts.scheme == "https" else 80)) + parts.path


class Endpoint:
    """An engine's address, with its key. Open it with `async with`. A path may have a query."""

    def __init__(
        self, url: str, api_key: str | None, limits: Limits, key_advice: str = KEY_ADVICE
    ) -> None:
        self.limits = limits
        self._key_advice = key_advice
        self._local: local_http.LocalClient | None = None
        self.point_at(url)
        self._vendor, self._key = vendor_at(url), api_key
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            # llama-server closes a connection after each stream while promising to keep it.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None, connect=limits.list_timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            json_serialize=lambda body: orjson.dumps(body).decode(),
            trust_env=not is_local(urlsplit(url).hostname or ""),
        )

    def point_at(self, url: str) -> None:
        """Send later requests to this address. After the first, only the port may differ."""
        parts = urlsplit(url)
        self.url = url.rstrip("/")
        self.name = parts.netloc.rpartition("@")[2]  # the host and port, safe to show
        if self._local is not None:
            self._local.close()
        if parts.scheme == "http" and is_local(parts.hostname or ""):
            self._local = local_http.LocalClient(self.url, self.limits)

    def drop_key(self) -> None:
        """Send later requests without the key."""
        self._headers = {}
        self._session.headers.popall("Authorization", None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._local is not None:
            self._local.close()
        await self._session.close()

    async def get(self, path: str, **options: Any) -> Any:
        """Return the JSON at this path, or None if there is none or we may not read it."""
        return parse_or_none(await self.get_bytes(path, **options))

    async def get_bytes(self, path: str, *, needs_key: bool = False, **options: Any) -> bytes:
        timeout = aiohttp.ClientTimeout(total=self.limits.list_timeout_s)
        status, body = await self.fetch("GET", path, timeout=timeout, **options)
        if needs_key and status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SetupError(f"The engine at {self.name} refused the key. {self._key_advice}")
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            raise EngineDownError(f"The engine at {self.name} is still starting.")
        return body if status < HTTPStatus.BAD_REQUEST else b""

    async def post(self, path: str, body: object, *, optional: bool = False) -> Any:
        """Post JSON and return the reply's. A refusal raises, or gives None if it is `optional`."""
        wait_s = self.limits.list_timeout_s if optional else self.limits.engine_start_s
        timeout = aiohttp.ClientTimeout(total=wait_s)
        response = await self.fetch("POST", path, json=body, timeout=timeout)
        if response.status < HTTPStatus.BAD_REQUEST:
            return parse_or_none(response.body)
        if optional:
            return None
        raise refusal(*response)

    async def fetch(self, method: str, path: str, **options: Any) -> Response:
        """Return the whole response, whatever its status. The options are aiohttp's."""
        async with self._request(method, path, **options) as response:
            return await self._read(response)

    async def stream(
        self, path: str, body: object, on_data: OnData, kind: EngineKind
    ) -> Response | None:
        """Post JSON, and hand the stream to `on_data`. Return a response that is not a stream.

        Cancelling closes the connection, which is what stops an engine.
        """
        if self._local is not None:
            request = self._local.encode(path, orjson.dumps(body), self._headers | kind.headers)
            try:
                reply = await self._local.post(request, on_data, reuse=kind.keeps_connections)
                return reply and self._without_key(reply)
            except OSError as error:
                raise EngineDownError(self._no_answer(plain_reason(error))) from error
            except local_http.BrokenResponseError:
                raise EngineCrashError(self._no_answer(_BROKE)) from None
        async with self._request("POST", path, json=body, headers=kind.headers) as response:
            if not local_http.is_stream(response.status, response.content_type):
                return await self._read(response)
            async for data in response.content.iter_any():
                if on_data(data):
                    break
        return None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:  # the engine has exited between two calls of one run
            raise EngineDownError(self._no_answer("it has stopped"))
        try:
            async with self._session.request(
                method, self.url + path, allow_redirects=False, **options
            ) as response:
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            reason = plain_reason(error) if isinstance(error, OSError) else _BROKE
            reached = not isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
            error_type = EngineCrashError if reached else EngineDownError
            raise error_type(self._no_answer(reason)) from error

    async def _read(self, response: aiohttp.ClientResponse) -> Response:
        """Read the body, but stop once it is over the frame limit."""
        body = bytearray()
        async for data in response.content.iter_any():
            body += data
            if len(body) > self.limits.frame_bytes:
                break
        return self._without_key(Response(response.status, bytes(body)))

    def _without_key(self, response: Response) -> Response:
        """A vendor's refusal may quote the key, and it reaches logs, pages and clients."""
        if self._vendor is None or self._key is None or response.status < HTTPStatus.BAD_REQUEST:
            return response
        if response.status == HTTPStatus.UNAUTHORIZED:  # these quote a part of it
            advice = f"Check {self._vendor.key_variable}, or the variable that key_env names."
            return Response(401, f"{self._vendor.title} refused the key. {advice}".encode())
        return Response(response.status, response.body.replace(self._key.encode(), b"[key]"))

    def _no_answer(self, reason: str) -> str:
        return f"The engine at {self.name} does not answer: {reason}."
