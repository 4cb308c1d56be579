"""Reads JSON bodies and uploads, within the limits on their size, depth and arrival time."""

import asyncio
import codecs
import contextlib
import sys
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from tokenroom_common import audio
from tokenroom_gateway.http_errors import HttpError
from tokenroom_protocol import errors, json_text
from tokenroom_protocol.errors import BadRequestError, RequestCancelledError
from tokenroom_protocol.limits import KIB, Limits
from tokenroom_protocol.text import shorten

_MOST_FIELDS = 256
_FIELDS_BYTES = 64 * KIB
_CONVERSIONS_AT_ONCE = 2


class _FormParser(MultiPartParser):
    spool_max_size = sys.maxsize  # or a recording would be written to the disk


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._arriving_bytes = 0  # of all the bodies that are being read
        self._converting = asyncio.Semaphore(_CONVERSIONS_AT_ONCE)

    async def read_json(self, request: Request) -> dict[str, Any]:
        encoding = _encoding_of(request)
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

    @contextlib.asynccontextmanager
    async def read_upload(self, request: Request) -> AsyncIterator[tuple[FormData, bytes]]:
        """Yield a form and its audio `file`, which count as arriving until the block ends."""
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise BadRequestError("The body must be multipart/form-data, as `curl -F` sends it.")
        if _encoding_of(request) not in ("", "identity"):
            raise HttpError(415, "unsupported_encoding", "Send a form without Content-Encoding.")
        limits = self._limits
        too_large = HttpError(413, "request_too_large", f"The audio file {audio.too_large(limits)}")
        with contextlib.ExitStack() as held:
            chunks = self._chunks(request, limits.audio_bytes + _FIELDS_BYTES, too_large, held)
            parser = _FormParser(request.headers, chunks, max_files=1, max_fields=_MOST_FIELDS)
            try:
                form = await parser.parse()
            except (MultiPartException, ValueError) as error:  # the latter is python-multipart's
                why = shorten(str(error)).rstrip(".")
                raise BadRequestError(f"The form cannot be read: {why}.") from None
            file = form.get("file")
            data = await file.read() if isinstance(file, UploadFile) else None
            await form.close()
            if data is None:
                message = "The form needs a `file` with a file name, as in `-F file=@talk.mp3`."
                raise BadRequestError(message, {"param": "file"})
            if len(data) > limits.audio_bytes:
                raise too_large
            yield form, data

    async def pack_audio(self, data: bytes) -> str:
        """Return an upload as a request holds it. Only a few large ones are converted at once."""
        is_large = len(data) > audio.most_bytes_sent(self._limits)
        async with self._converting if is_large else contextlib.nullcontext():
            return await audio.pack(data, self._limits)

    async def _read(self, request: Request) -> bytes:
        data = bytearray()
        with contextlib.ExitStack() as held:
            async for chunk in self._chunks(request, self._limits.frame_bytes, None, held):
                data += chunk
        return bytes(data)

    async def _chunks(
        self,
        request: Request,
        most_bytes: int,
        too_large: HttpError | None,
        held: contextlib.ExitStack,
    ) -> AsyncGenerator[bytes, None]:
        """Yield a body as it arrives. It counts against `waiting_bytes` while it is `held`."""
        limits, size, chunks = self._limits, 0, request.stream()

        @held.callback
        def release() -> None:
            self._arriving_bytes -= size

        try:
            while True:
                async with asyncio.timeout(limits.http_stall_s):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                size += len(chunk)
                self._arriving_bytes += len(chunk)
                if size > most_bytes:
                    raise too_large or self._too_large()
                if self._arriving_bytes > limits.waiting_bytes:
                    raise errors.overloaded("waiting_bytes", limits.waiting_bytes)
                yield chunk
        except TimeoutError:
            message = f"The body stopped arriving (limit http_stall_s: {limits.http_stall_s:g})."
            raise HttpError(408, "request_timeout", message) from None
        except ClientDisconnect:
            raise RequestCancelledError("The client left.") from None

    def _gunzip(self, data: bytes) -> bytes:
        try:
            plain = zlib.decompressobj(wbits=31).decompress(data, self._limits.frame_bytes + 1)
        except zlib.error:
            raise BadRequestError("The body is not the gzip that Content-Encoding says.") from None
        if len(plain) > self._limits.frame_bytes:
            raise self._too_large()
        return plain

    def _too_large(self) -> HttpError:
        message = f"The body is too large (limit frame_bytes: {self._limits.frame_bytes})."
        return HttpError(413, "request_too_large", message)


def _encoding_of(request: Request) -> str:
    return request.headers.get("content-encoding", "identity").strip().lower()
