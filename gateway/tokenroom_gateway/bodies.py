"""Reads JSON request bodies, within the limits on their size, depth and arrival time."""

import asyncio
import codecs
import zlib
from typing import Any

from starlette.requests import ClientDisconnect, Request

from tokenroom_gateway.http_errors import HttpError
from tokenroom_protocol import errors, json_text
from tokenroom_protocol.errors import BadRequestError, RequestCancelledError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._arriving_bytes = 0  # of all the bodies that are being read

    async def read_json(self, request: Request) -> dict[str, Any]:
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("", "identity", "gzip"):
            message = f"The encoding {shorten(encoding, 40)!r} is not supported. Use gzip or none."
            raise HttpError(415, "unsupported_encoding", message)
        data = await self._read(request)
        data = (self._gunzip(data) if encoding == "gzip" else data).removeprefix(codecs.BOM_UTF8)
        try:
            body = json_text.parse(data)
        except ValueError as error:
            raise BadRequestError(
                f"The body is not JSON in UTF-8: {shorten(str(error))}."
            ) from None
        if not isinstance(body, dict):
            raise BadRequestError("The body must be a JSON object.")
        json_text.check_depth(body, data, self._limits.json_depth)
        return body

    async def _read(self, request: Request) -> bytes:
        limits, data, chunks = self._limits, bytearray(), request.stream()
        try:
            while True:
                async with asyncio.timeout(limits.http_stall_s):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return bytes(data)
                data += chunk
                self._arriving_bytes += len(chunk)
                self._check_size(data)
                if self._arriving_bytes > limits.waiting_bytes:
                    raise errors.overloaded("waiting_bytes", limits.waiting_bytes)
        except TimeoutError:
            message = f"The body stopped arriving (limit http_stall_s: {limits.http_stall_s:g})."
            raise HttpError(408, "request_timeout", message) from None
        except ClientDisconnect:
            raise RequestCancelledError("The client left.") from None
        finally:
            self._arriving_bytes -= len(data)

    def _gunzip(self, data: bytes) -> bytes:
        try:
            plain = zlib.decompressobj(wbits=31).decompress(data, self._limits.frame_bytes + 1)
        except zlib.error:
            raise BadRequestError("The body is not the gzip that Content-Encoding says.") from None
        self._check_size(plain)
        return plain

    def _check_size(self, data: bytes | bytearray) -> None:
        if len(data) > self._limits.frame_bytes:
            message = f"The body is too large (limit frame_bytes: {self._limits.frame_bytes})."
            raise HttpError(413, "request_too_large", message)
