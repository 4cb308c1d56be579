"""Transcribes a recording on a card, one window of half a minute after the other.

So a recording of any length takes little memory, its progress shows, and a cancel soon frees the
engine. docs/beyond-chat.md says what a client sees of this.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeVar

from tokenroom_boxagent.engines.base import Speech
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_boxagent.serving.audio_windows import BYTES_PER_S, WINDOW_BYTES, first_window
from tokenroom_boxagent.serving.run import Run
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common import audio
from tokenroom_protocol.errors import BoxOfflineError
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Delta, Usage
from tokenroom_protocol.work.transcription import (
    TOKENS_PER_SECOND,
    Segment,
    TranscriptionRequest,
    TranscriptionResult,
    Word,
)

_Timed = TypeVar("_Timed", Segment, Word)
_UNSPACED_LANGUAGES = ("zh", "yue", "ja", "th", "lo", "my", "km")


@dataclass
class _Draft:
    """What has been heard so far."""

    text: str = ""
    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    sound_s: float = 0
    tokens: int = 0

    def add(self, speech: Speech, start_s: float, length_s: float, *, spaced: bool) -> None:
        def placed(part: _Timed) -> _Timed:
            # Whisper often lets the last segment run past the end of the sound.
            start = min(max(part.start, 0), length_s)
            end = min(max(part.end, start), length_s)
            times = {"start": round(start_s + start, 2), "end": round(start_s + end, 2)}
            return part.model_copy(update=times)

        self.text += " " * bool(spaced and self.text and speech.text) + speech.text
        self.segments += map(placed, speech.segments or ())
        self.words += map(placed, speech.words or ())
        self.sound_s += length_s
        counted = sum(len(segment.tokens) for segment in speech.segments or ())
        self.tokens += counted or -(-len(speech.text.encode()) // BYTES_PER_TOKEN)

    @property
    def usage(self) -> Usage:
        read = round(self.sound_s * TOKENS_PER_SECOND)
        return Usage(
            prompt_tokens=read, completion_tokens=self.tokens, total_tokens=read + self.tokens
        )


async def serve(
    run: Run[TranscriptionResult], request: TranscriptionRequest
) -> TranscriptionResult:
    draft, samples, position = _Draft(), b"", 0
    job = run.dispatch.job
    sent = job.continues.content if job and job.continues else ""
    async with (
        _turn(run),
        audio.decoding(audio.unpack(request.audio), run.card.limits) as decoder,
    ):
        while samples := samples + await decoder.read(WINDOW_BYTES - len(samples)):
            window = await run_in_thread(first_window, samples)
            if window.sound:
                speech = await _transcribe_window(run, request, window.sound)
                if speech.text and request.language is None:  # detecting it doubles the work
                    request = request.model_copy(update={"language": speech.language})
                spaced = request.translate or request.language not in _UNSPACED_LANGUAGES
                start_s = (position + window.sound_at) / BYTES_PER_S
                draft.add(speech, start_s, len(window.sound) / BYTES_PER_S, spaced=spaced)
            if request.stream:
                sent = _send_new_text(run, draft.text, sent)
            run.note_progress()
            samples, position = samples[window.size :], position + window.size
    if not draft.text.startswith(sent):
        raise _cannot_continue()
    return TranscriptionResult(
        text=draft.text,
        language=request.language,
        duration=round(position / BYTES_PER_S, 2),
        segments=draft.segments if request.timestamps else [],
        words=draft.words if request.timestamps == "word" else [],
        usage=draft.usage,
    )


@contextlib.asynccontextmanager
async def _turn(run: Run[TranscriptionResult]) -> AsyncIterator[None]:
    """Wait for a slot. Requests that queue in whisper-server keep it from answering pings."""
    card, gate = run.card, run.card.traffic.pool_gate
    async with (
        card.traffic.decoding,
        gate.exclusive() if card.engine_model.slots == 1 else gate.shared(),
    ):
        yield


async def _transcribe_window(
    run: Run[TranscriptionResult], request: TranscriptionRequest, sound: bytes
) -> Speech:
    # The engine is silent until a window is done, and answers pings even if its model hangs.
    card, limit_s = run.card, run.card.limits.audio_window_s
    fault = f"The engine hangs on half a minute of sound (limit audio_window_s: {limit_s:g})."
    watchdog = asyncio.get_running_loop().call_later(limit_s, card.give_up_on_engine, fault)
    try:
        async with run.calling_engine(PartialText(lambda _: None, card.limits)) as engine:
            return await engine.transcribe(card.engine_model, request, sound)
    finally:
        watchdog.cancel()


def _send_new_text(run: Run[TranscriptionResult], text: str, sent: str) -> str:
    """Send what the client lacks, and return all that it has. After a failover it is ahead."""
    if sent.startswith(text):
        return sent
    if not text.startswith(sent):
        raise _cannot_continue()
    run.send(Delta(text[len(sent) :]))
    return text


def _cannot_continue() -> BoxOfflineError:
    return BoxOfflineError("The transcript broke off, and the next card heard other words.")
