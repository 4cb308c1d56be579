"""Scripted engines for speech, and recordings whose words they really have to hear.

Each word is a tone of its own pitch. So a recording keeps its words through any codec, and a
transcript can be checked exactly: `recording("one two")` comes back as "one two".

    python -m tests.support.whisper --port PORT [--delay SECONDS]

It also takes whisper-server's flags, so `install` can make it a box's own program.
"""

import argparse
import asyncio
import io
import json
import os
import sys
import wave
from fractions import Fraction
from pathlib import Path

import numpy as np
from aiohttp import web

from tests.support.engine import ScriptedEngine

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "PAUSE"]
RATE = 16_000
WORD_S = 0.6
_TONE_S, _LOWEST_HZ, _STEP_HZ = 0.4, 400, 150
# The container, the codec and the rate of each usual kind of recording.
FORMATS = {
    "webm": ("webm", "libopus", 48_000),
    "ogg": ("ogg", "libopus", 48_000),
    "mp3": ("mp3", "libmp3lame", 44_100),
    "m4a": ("ipod", "aac", 44_100),
    "wav": ("wav", "pcm_s16le", 44_100),
    "flac": ("flac", "flac", 22_050),
}


def samples_of(text):
    """A number among the words stands for that many seconds of silence."""
    times = np.arange(int(_TONE_S * RATE)) / RATE
    parts = []
    for word in text.split():
        if word in WORDS:
            pitch = _LOWEST_HZ + _STEP_HZ * WORDS.index(word)
            parts += [8000 * np.sin(2 * np.pi * pitch * times)]
        parts += [np.zeros(round((WORD_S - _TONE_S if word in WORDS else float(word)) * RATE))]
    return np.concatenate(parts).astype(np.int16)


def recording(text, kind="flac"):
    return encode(samples_of(text), kind)


def encode(samples, kind, rate=RATE):
    """Writes stereo. A WebM has no duration, as from a browser; an M4A has its index last."""
    import av

    container, codec, new_rate = FORMATS[kind]
    output = io.BytesIO()
    with av.open(output, "w", container, {"live": "1"} if kind == "webm" else {}) as file:
        stream = file.add_stream(codec, new_rate, layout="stereo")
        for start in range(0, len(samples), rate):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + rate], "s16", "mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return output.getvalue()


def read_wav(data):
    with wave.open(io.BytesIO(data)) as file:
        assert (file.getnchannels(), file.getsampwidth()) == (1, 2)
        return np.frombuffer(file.readframes(file.getnframes()), np.int16), file.getframerate()


def hear(wav):
    """Returns each word with its start and end. Like Whisper, it makes one up for silence."""
    samples, rate = read_wav(wav)
    assert rate == RATE
    assert RATE <= len(samples) <= 30 * RATE
    step = RATE // 50
    loud = samples[: len(samples) // step * step].reshape(-1, step).std(axis=1) > 1000
    words = []
    for start, end in np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2):
        tone = samples[start * step : end * step]
        pitch = np.abs(np.fft.rfft(tone)).argmax() * RATE / len(tone)
        word = WORDS[round((pitch - _LOWEST_HZ) / _STEP_HZ) % len(WORDS)]
        words.append({"word": f" {word}", "start": int(start) / 50, "end": int(end) / 50})
    return words or [{"word": " Thanks", "start": 0, "end": 30}]


class ScriptedWhisper(ScriptedEngine):
    """whisper-server. It waits at the word PAUSE until `go` is set, and translates to capitals."""

    def __init__(self, models=("m",), english_only=False, prefix="", delay_s=0):
        super().__init__(models)
        self.english_only = english_only
        self.prefix = prefix
        self.delay_s = delay_s
        self.audio_ctx = "0"
        self.spell = str
        """Replace it to make this a model that hears other words."""

    def routes(self):
        return [
            web.get(f"{self.prefix}/", self.show_page),
            web.get(f"{self.prefix}/health", self.show_health),
            web.post(f"{self.prefix}/inference", self.infer),
        ]

    async def show_page(self, _):
        return web.Response(text="<title>Whisper.cpp Server</title>", content_type="text/html")

    async def show_health(self, _):
        return web.json_response({"status": "ok"})

    async def listen(self, form, translate):
        words = hear(form["file"].file.read())
        form["file"].file.close()
        if words[0]["word"] != " Thanks" or self.requests:
            self.requests.append({name: form[name] for name in form if name != "file"})
        self.running += 1
        try:
            await asyncio.sleep(self.delay_s)
            if any(word["word"] == " PAUSE" for word in words):
                await self.pause()
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        finally:
            self.running -= 1
        spell = str.upper if translate else self.spell
        words = [word | {"word": spell(word["word"])} for word in words]
        text = "".join(word["word"] for word in words)
        segment = {"text": text, "start": words[0]["start"], "end": words[-1]["end"]}
        return segment | {"tokens": list(range(len(words))), "avg_logprob": -0.1}, words

    async def infer(self, request):
        form = await request.post()
        segment, words = await self.listen(form, form["translate"] == "true")
        if form["prompt"] == "launch":
            segment["text"] = json.dumps({"flags": sys.argv[1:], "pid": os.getpid(), **os.environ})
        # It lists tokens, of which a word may have several.
        tokens = [w | {"word": part} for w in words for part in (w["word"][:3], w["word"][3:])]
        is_english = self.english_only or form["language"] == "en"
        # Like the real one, it detects the language in the window of the request before.
        is_misheard = form["language"] == "auto" and self.audio_ctx != "0"
        self.audio_ctx = form["audio_ctx"]
        language = "english" if is_english else "nynorsk" if is_misheard else "german"
        reply = {"language": language, "text": f"{segment['text']}\n"}
        return web.json_response(reply | {"segments": [segment | {"words": tokens}]})


class ScriptedSpeechApi(ScriptedWhisper):
    """An engine with OpenAI's routes for audio, which gives these `granularities`."""

    def __init__(self, granularities=("segment", "word"), translates=True, task=None):
        super().__init__()
        self.granularities, self.translates, self.task = granularities, translates, task

    def routes(self):
        paths = ["transcriptions", *["translations"] * self.translates]
        return [
            web.get("/v1/models", self.list_models),
            *(web.post(f"/v1/audio/{path}", self.infer) for path in paths),
        ]

    async def list_models(self, _):
        return web.json_response({"data": [{"id": "m", "task": self.task}]})

    async def infer(self, request):
        form = await request.post()
        segment, words = await self.listen(form, request.path.endswith("translations"))
        if form["response_format"] == "json":
            return web.json_response({"text": segment["text"]})
        asked = form.getall("timestamp_granularities[]", ["segment"])
        if not set(asked) <= set(self.granularities):
            return web.json_response({"error": {"message": "no such timestamps"}}, status=400)
        reply = {"text": segment["text"], "language": "de", "segments": [segment]}
        return web.json_response(reply | {"words": words if "word" in asked else None})


def install(path, log=""):
    """Writes a whisper-server that runs this module, and whose --help begins with `log`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    root = Path(__file__).parents[2]
    path.write_text(
        f'#!/bin/sh\n[ "$1" = --help ] && echo "{log}" >&2 && exit\n'
        f'PYTHONPATH="{root}" exec "{sys.executable}" -m tests.support.whisper "$@"\n'
    )
    path.chmod(0o755)
    return path


async def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--request-path", default="")
    parser.add_argument("--delay", type=float, default=0, help="seconds for each window")
    flags, _ = parser.parse_known_args()
    engine = ScriptedWhisper(prefix=flags.request_path, delay_s=flags.delay)
    engine.port = flags.port
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
