"""Harmful recordings get a clear answer under a memory cap, and never reach the engine."""

import io
import random
import struct
import subprocess
import sys

import av
import numpy as np
import pytest

from tests.support.whisper import FORMATS, RATE, ScriptedWhisper, encode, recording, samples_of
from tokenroom import BadRequestError, Limits
from tokenroom_common import audio

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
WORDS = "one two three four five six"


def silence(seconds):
    """An hour is some 20 KB as FLAC, and 115 MB as the samples that an engine takes."""
    output, frame_s = io.BytesIO(), 4
    frame = av.AudioFrame.from_ndarray(np.zeros((1, frame_s * RATE), np.int16), "s16", "mono")
    frame.sample_rate = RATE
    with av.open(output, "w", "flac") as file:
        options = {"frame_size": str(frame.samples), "compression_level": "0"}
        stream = file.add_stream("flac", RATE, options, layout="mono")
        for _ in range(seconds // frame_s):
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return output.getvalue()


def wav(rate, channels, data, claimed_bytes=None):
    form = struct.pack("<IHHIIHH", 16, 1, channels, rate, rate * channels * 2, channels * 2, 16)
    size = struct.pack("<I", claimed_bytes or len(data))
    return b"RIFF\xff\xff\xff\xffWAVEfmt " + form + b"data" + size + data


def scrambled(data):
    """Keeps the header and the index, and turns every fifth byte between them into noise."""
    data = bytearray(data)
    data[400:-2000:5] = random.Random(1).randbytes(len(data[400:-2000:5]))
    return bytes(data)


async def serve(cluster):
    await cluster.start(boxes=0)
    engine = await cluster.engine(ScriptedWhisper)
    await cluster.box("b", engine, {"engines": [f"{engine.url}?model=m"]})
    await cluster.serving(1)
    return engine


@pytest.mark.slow
async def test_corrupt_audio_is_refused_by_its_cause_and_the_card_serves_on(cluster, tmp_path):
    cluster.limit(audio_memory_bytes=500 << 20)
    engine = await serve(cluster)
    (tmp_path / "private.wav").write_bytes(recording(WORDS, "wav"))
    for file, cause in [
        (random.Random(1).randbytes(100_000), "in no known format"),
        (recording(WORDS, "m4a")[:-2000], "cut short"),
        (scrambled(recording(WORDS, "m4a")), "is damaged"),
        (recording(WORDS, "flac")[:400] + bytes(50_000), "has no sound that can be decoded"),
        (wav(RATE, 1, b""), "has no sound"),
        (wav(1, 1, bytes(2_000_000)), "limit audio_s"),  # 32 GB at the engine's rate
        (b"ffconcat version 1.0\nfile private.wav\n", "in no known format"),
    ]:
        with pytest.raises(BadRequestError, match=cause) as refusal:
            await cluster.ask.transcribe(file)
        assert refusal.value.param == "file"
    assert engine.requests == []
    claims_gigabytes = wav(RATE, 1, samples_of(WORDS).tobytes(), 2**32 - 2)
    assert (await cluster.ask.transcribe(claims_gigabytes)).text == WORDS


@pytest.mark.parametrize("kind", FORMATS)
async def test_every_format_is_heard_and_one_that_broke_off_as_far_as_it_goes(cluster, kind):
    await serve(cluster)
    file = recording(f"{WORDS} " * 3, kind)
    assert (await cluster.ask.transcribe(file)).text.split() == WORDS.split() * 3
    if kind != "m4a":  # its index comes last
        assert (await cluster.ask.transcribe(file[: len(file) // 2])).text.startswith(WORDS)


async def test_hiss_and_hum_count_as_silence(cluster):
    engine = await serve(cluster)
    hum = 3000 * np.sin(np.arange(5 * RATE) * 2 * np.pi * 50 / RATE)
    noise = (hum + np.random.default_rng(1).normal(0, 300, len(hum))).astype(np.int16)
    assert ((await cluster.ask.transcribe(encode(noise, "flac"))).text, engine.requests) == ("", [])


# Its engine can only fail, and it has less memory to spare than the hour's samples would take.
CAPPED = """
import asyncio, base64, resource, sys
from types import SimpleNamespace as Stub
import numpy, psutil
from tokenroom_boxagent.cards.traffic import Traffic
from tokenroom_boxagent.serving.transcription import serve
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.transcription import TranscriptionRequest

limits = Limits(audio_memory_bytes=500 << 20)
card = Stub(limits=limits, traffic=Traffic(limits), engine_model=Stub(slots=1))
run = Stub(card=card, dispatch=Stub(job=None), note_progress=lambda: None)
request = TranscriptionRequest(audio=base64.b64encode(sys.stdin.buffer.read()).decode())
cap = psutil.Process().memory_info().data + (80 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
result = asyncio.run(serve(run, request))
print(repr(result.text), result.duration, result.usage.total_tokens)
"""


@pytest.mark.slow
@ON_LINUX
def test_an_hour_of_silence_is_an_empty_text_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", CAPPED], input=silence(3600), capture_output=True)
    assert done.stdout == b"'' 3600.0 0\n", done.stderr.decode()


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("audio_s", 60),
        ("audio_decode_s", 0.001),
        pytest.param("audio_memory_bytes", 1 << 20, marks=ON_LINUX),
    ],
)
async def test_the_box_holds_its_own_limits(cluster, limit, value):
    cluster.limit(**{limit: value})
    await serve(cluster)
    with pytest.raises(BadRequestError, match=f"limit {limit}: {value}"):
        await cluster.ask.transcribe(silence(64))


async def test_a_recording_that_fits_no_frame_even_as_opus_is_refused():
    noise = np.random.default_rng(1).bytes(20 * RATE * 2)
    with pytest.raises(BadRequestError, match="limit frame_bytes"):
        await audio.pack(wav(RATE, 1, noise), Limits(frame_bytes=80_000))
