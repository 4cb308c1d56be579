"""Reads JSON bodies and uploads, within the limits on their size, depth and arrival time."""

import asyncio
import codecs
import contextlib
import sys
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Self

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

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


class _Body:
    """One body as it arrives. Inside `with`, its bytes count against `waiting_bytes`."""

    def __init__(
        self, reader: "BodyReader", request: Request, most_bytes: int, too_large: str
    ) -> None:
        self.is_complete = False
        self._reader = reader
        self._receive = request.receive
        self._most_bytes, self._too_large = most_bytes, too_large
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.arriving_bytes -= self._size

    async def next_chunk(self) -> bytes:
        reader, limits = self._reader, self._reader.limits
        try:
            async with asyncio.timeout(limits.http_stall_s):
                message = await self._receive()
        except TimeoutError:
            why = f"The body stopped arriving (limit http_stall_s: {limits.http_stall_s:g})."
            raise HttpError(408, "request_timeout", why) from None
        if message["type"] == "http.disconnect":
            raise RequestCancelledError("The client left.")
        chunk: bytes = message.get("body", b"")
        self.is_complete = not message.get("more_body")
        self._size += len(chunk)
        reader.arriving_bytes += len(chunk)
        if self._size > self._most_bytes:
            raise _too_large(self._too_large)
        if reader.arriving_bytes > limits.waiting_bytes:
            raise errors.overloaded("waiting_bytes", limits.waiting_bytes)
        return chunk

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        while not self.is_complete:
            yield await self.next_chunk()


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.arriving_bytes = 0
        """Of all the bodies that are being read."""
        self._large_body = f"The body is too large (limit frame_bytes: {limits.frame_bytes})."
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
        json_text.check_depth(body, data, self.limits.json_depth)
        return body

    @contextlib.asynccontextmanager
    async def read_upload(self, request: Request) -> AsyncIterator[tuple[FormData, bytes]]:
        """Yield a form and its audio `file`, which count as arriving until the block ends."""
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise BadRequestError("The body must be multipart/form-data, as `curl -F` sends it.")
        if _encoding_of(request) not in ("", "identity"):
            raise HttpError(415, "unsupported_encoding", "Send a form without Content-Encoding.")
        limits = self.limits
        large_file = f"The audio file {audio.too_large(limits)}"
        with _Body(self, request, limits.audio_bytes + _FIELDS_BYTES, large_file) as upload:
            parser = _FormParser(
                request.headers, upload.chunks(), max_files=1, max_fields=_MOST_FIELDS
            )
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
                raise _too_large(large_file)
            yield form, data

    async def pack_audio(self, data: bytes) -> str:
        """Return an upload as a request holds it. Only a few large ones are converted at once."""
        is_large = len(data) > audio.most_bytes_sent(self.limits)
        async with self._converting if is_large else contextlib.nullcontext():
            return await audio.pack(data, self.limits)

    async def _read(self, request: Request) -> bytes:
        data = bytearray()
        with _Body(self, request, self.limits.frame_bytes, self._large_body) as body:
            while not body.is_complete:
                data += await body.next_chunk()
        return bytes(data)

    def _gunzip(self, data: bytes) -> bytes:
        try:
            plain = zlib.decompressobj(wbits=31).decompress(data, self.limits.frame_bytes + 1)
        except zlib.error:
            raise BadRequestError("The body is not the gzip that Content-Encoding says.") from None
        if len(plain) > self.limits.frame_bytes:
            raise _too_large(self._large_body)
        return plain


def _too_large(message: str) -> HttpError:
    return HttpError(413, "request_too_large", message)


def _encoding_of(request: Request) -> str:
    encodings = request.headers.getlist("content-encoding")  # `get` is slow for an absent header
    return encodings[0].strip().lower() if encodings else "identity"
