"""Decodes a recording, or compresses one that is too large to send.

FFmpeg runs in a process of its own. So a file can neither crash a role nor fill its memory, and
cancelling really stops the work. The file goes through pipes, and never reaches the disk.
"""

import asyncio
import base64
import contextlib
import sys
from collections.abc import AsyncIterator
from subprocess import DEVNULL, PIPE

from tokenroom_common import audio_decoder
from tokenroom_common.audio_decoder import Fault
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import BadRequestError, ModelError, OverloadedError, TokenroomError
from tokenroom_protocol.limits import KIB, Limits

_OTHER_FIELDS_BYTES = 64 * KIB
_FORMATS = "Send WebM, Ogg, MP3, M4A, WAV or FLAC."


class Decoder:
    """The output of a running `audio_decoder`."""

    def __init__(self, process: asyncio.subprocess.Process, limits: Limits) -> None:
        self._process = process
        self._limits = limits

    async def read(self, size: int) -> bytes:
        """Return the next bytes, which are fewer only at the end. Raise if the file is bad."""
        assert self._process.stdout is not None
        limit_s = self._limits.audio_decode_s
        try:
            async with asyncio.timeout(limit_s):
                try:
                    return await self._process.stdout.readexactly(size)
                except asyncio.IncompleteReadError as end:
                    if exit_code := await self._process.wait():
                        raise _error_for(exit_code, self._limits) from None
                    return end.partial
        except TimeoutError:
            why = f"takes too long to decode (limit audio_decode_s: {limit_s:g}). Split it."
            raise _refusal(why) from None


@contextlib.asynccontextmanager
async def decoding(data: bytes, limits: Limits, opus_bytes: int = 0) -> AsyncIterator[Decoder]:
    """Start decoding a file to 16-bit mono at 16 kHz, or to Opus of at most `opus_bytes`."""
    arguments = map(str, (limits.audio_s, limits.audio_memory_bytes, opus_bytes))
    command = [sys.executable, "-P", audio_decoder.__file__, *arguments]
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
        )
    except OSError as error:
        raise OverloadedError(f"The audio decoder cannot start: {plain_reason(error)}.") from None
    assert process.stdin is not None
    try:
        with contextlib.suppress(ConnectionError, RuntimeError):  # its exit code will say why
            process.stdin.write(data)
            process.stdin.close()
        yield Decoder(process, limits)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        assert process.stdout is not None
        await process.stdout.read()  # asyncio closes its pipe only once that has been read
        await process.wait()


def most_bytes_sent(limits: Limits) -> int:
    """Return the size of the largest file that fits a request as it is."""
    room = limits.payload_bytes
    return (room - min(_OTHER_FIELDS_BYTES, room // 4)) * 3 // 4


async def pack(data: bytes, limits: Limits) -> str:
    """Return a file in base64 for a request. One that no frame can hold becomes Opus first."""
    if not data:
        raise _refusal("is empty.")
    if len(data) > limits.audio_bytes:
        raise _refusal(too_large(limits))
    if len(data) > (most_bytes := most_bytes_sent(limits)):
        async with decoding(data, limits, most_bytes) as decoder:
            data = await decoder.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise _error_for(Fault.TOO_LARGE, limits)
    return base64.b64encode(data).decode()


def unpack(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise _refusal("is not in base64.") from None


def too_large(limits: Limits) -> str:
    """Return the end of the sentence that refuses a file for its size."""
    return f"is too large (limit audio_bytes: {limits.audio_bytes}). Send Opus or MP3, or split it."


def _error_for(exit_code: int, limits: Limits) -> TokenroomError:
    damaged = "is damaged, so its sound cannot be decoded. Record or convert it again."
    reasons: dict[int, str] = {
        Fault.UNREADABLE: f"is in no known format, or is cut short. {_FORMATS}",
        Fault.NO_SOUND: "has no sound that can be decoded. Record or convert it again.",
        Fault.DAMAGED: damaged,
        Fault.TOO_LONG: f"is too long (limit audio_s: {limits.audio_s:g}). Split it.",
        Fault.TOO_LARGE: f"fits no frame (limit frame_bytes: {limits.frame_bytes}). Split it.",
        Fault.MEMORY: "needs too much memory to decode (limit audio_memory_bytes: "
        f"{limits.audio_memory_bytes}). Convert it to Opus or MP3.",
    }
    if exit_code in reasons or exit_code < 0:  # a signal: the file has crashed FFmpeg
        return _refusal(reasons.get(exit_code, damaged))
    return ModelError(f"The audio decoder failed with code {exit_code}. Install `av` again.")


def _refusal(why: str) -> BadRequestError:
    return BadRequestError(f"The audio file {why}", {"param": "file"})
