"""Sends sound to an engine as a form, and reads the transcript in Whisper's `verbose_json`."""

import io
import math
import re
import wave
from collections.abc import Mapping
from typing import Any

import aiohttp

from tokenroom_boxagent.engines import engine_errors
from tokenroom_boxagent.engines.base import Speech
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.output.json_path import at, items, parse, text
from tokenroom_common.audio_decoder import SAMPLE_BYTES, SAMPLE_RATE
from tokenroom_protocol import languages
from tokenroom_protocol.errors import ModelError
from tokenroom_protocol.work.transcription import Segment, TranscriptionRequest, Word

TRIAL = TranscriptionRequest(audio="-")
"""The options for trying an engine. Adapters take the sound apart from its request."""

_LEAST_BYTES = SAMPLE_RATE * SAMPLE_BYTES * 11 // 10  # engines refuse or skip less than a second
_PUNCTUATION_AROUND = re.compile(r"""^[\s"“„«(\[¿¡]+|[\s"”»)\].,!?:;…。，！？、]+$""")  # noqa: RUF001
# Whisper's own rule for a segment that it has made up.
_NO_SPEECH_ABOVE, _UNSURE_BELOW = 0.6, -1


async def post_sound(
    endpoint: Endpoint,
    route: str,
    fields: list[tuple[str, str]],
    sound: bytes,
    headers: Mapping[str, str] | None = None,
) -> Any:
    """Post 16-bit mono samples at 16 kHz as a WAV file, and return the reply's JSON."""
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, SAMPLE_BYTES, SAMPLE_RATE, 0, "NONE", ""))
        wav.writeframes(sound.ljust(_LEAST_BYTES, b"\0"))
    form = aiohttp.FormData(fields)
    form.add_field("file", file.getvalue(), filename="audio.wav", content_type="audio/wav")
    response = await endpoint.fetch("POST", route, data=form, headers=headers)
    if response.status != 200 or at(reply := parse(response.body), "error"):
        raise engine_errors.classify(*response, [""], 0)
    if not isinstance(at(reply, "text"), str):
        raise ModelError("The engine sent no transcript.")
    return reply


def read_speech(reply: Any) -> Speech:
    """Read a reply, without the segments that are not speech."""
    language = languages.code_of(text(reply, "language"))
    segments = words = None
    if isinstance(at(reply, "words"), list):
        words = words_in(reply["words"])
    if isinstance(at(reply, "segments"), list):
        segments = [_segment(entry) for entry in reply["segments"] if is_speech(entry)]
        if len(segments) < len(reply["segments"]):
            spoken = "".join(segment.text for segment in segments)
            words = words and [
                w for w in words if any(s.start <= w.start < s.end for s in segments)
            ]
            return Speech(spoken.strip(), language, segments, words)
    return Speech(reply["text"].strip(), language, segments, words)


def is_speech(segment: Any) -> bool:
    if text(segment, "text").strip() in ("", "[BLANK_AUDIO]"):
        return False
    is_unsure = _number(segment, "avg_logprob") < _UNSURE_BELOW
    return not (is_unsure and _number(segment, "no_speech_prob") > _NO_SPEECH_ABOVE)


def words_in(entries: list[Any]) -> list[Word]:
    """Read timed words. As in OpenAI's answers, they have no punctuation around them."""
    return [
        Word(word=word, start=_number(entry, "start"), end=_number(entry, "end"))
        for entry in entries
        if (word := _PUNCTUATION_AROUND.sub("", text(entry, "word")[:1000]))
    ]


def _segment(entry: Any) -> Segment:
    numbers = ("start", "end", "temperature", "avg_logprob", "no_speech_prob")
    tokens = [
        token for token in items(entry, "tokens") if type(token) is int and 0 <= token < 2**32
    ]
    fields = {name: _number(entry, name) for name in numbers}
    return Segment.model_validate(fields | {"text": text(entry, "text"), "tokens": tokens})


def _number(entry: Any, name: str) -> float:
    value = at(entry, name)
    return float(value) if type(value) in (int, float) and math.isfinite(value) else 0.0
