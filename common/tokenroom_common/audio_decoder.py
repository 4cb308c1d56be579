"""The program that decodes one recording. `audio.py` runs it in a process of its own.

It reads a file from its input, and writes the sound in mono at 16 kHz to its output: as 16-bit
samples, or as Ogg Opus if it is given a size to fit. Its exit code is a `Fault`, or 0.
"""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

SAMPLE_RATE = 16_000
SAMPLE_BYTES = 2

_PCM = [f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32") for order in ("le", "be")]
_CODECS = ["opus", "libopus", "vorbis", "libvorbis", "mp3float", "mp3", "mp2", "mp2float", "aac"]
_CODECS += ["flac", "alac", "ac3", "eac3", "amrnb", "amrwb", "adpcm_ima_wav", "adpcm_ms", "gsm_ms"]
_CODECS += [*_PCM, "pcm_u8", "pcm_f64le", "pcm_alaw", "pcm_mulaw"]
# FFmpeg also knows playlists, which name other files and addresses, and would decode pictures.
_ALLOWED = {
    "format_whitelist": "wav,flac,ogg,mp3,matroska,mov,aac,aiff,caf,amr,mpeg",
    "codec_whitelist": ",".join(_CODECS),
    "protocol_whitelist": "none",
}
_FORGIVEN_PACKETS = 10
_BEST_BIT_RATE, _WORST_BIT_RATE = 48_000, 6_000
_OGG_SHARE = 0.9  # the rest of the size is for Ogg's own pages


class Fault(IntEnum):
    UNREADABLE = 64
    NO_SOUND = 65
    DAMAGED = 66
    TOO_LONG = 67
    TOO_LARGE = 68
    MEMORY = 69


def main(most_s: float, memory_bytes: int, opus_bytes: int) -> None:
    import av

    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    try:
        data = sys.stdin.buffer.read()
        seconds = _length_of(data, most_s)
        frames = _resampled(data, most_s)
        if opus_bytes:
            _write_opus(
                frames, sys.stdout.buffer, opus_bytes * 8 * _OGG_SHARE / (seconds or most_s)
            )
        else:
            for frame in frames:
                sys.stdout.buffer.write(bytes(frame.planes[0])[: frame.samples * SAMPLE_BYTES])
    except MemoryError:
        sys.exit(Fault.MEMORY)
    except (av.FFmpegError, ValueError):
        sys.exit(Fault.DAMAGED)


def _open(data: bytes) -> "InputContainer":
    import av

    try:
        file = av.open(io.BytesIO(data), "r", container_options=_ALLOWED, metadata_errors="ignore")
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError):
        sys.exit(Fault.UNREADABLE)
    if not file.streams.audio:
        sys.exit(Fault.NO_SOUND)
    if file.streams.audio[0].codec_context is None:
        sys.exit(Fault.UNREADABLE)
    return file


def _length_of(data: bytes, most_s: float) -> float:
    """Add up the packets' lengths, which needs no decoding. Browsers write none in the header."""
    with _open(data) as file:
        stream = file.streams.audio[0]
        ticks = sum(packet.duration or 0 for packet in file.demux(stream))
        seconds = float(ticks * (stream.time_base or 0))
    if seconds > most_s + 1:  # encoders pad a recording a little
        sys.exit(Fault.TOO_LONG)
    return seconds


def _decoded(file: "InputContainer") -> Iterator["AudioFrame"]:
    """Yield the first sound track. A few bad packets are skipped: a cut file ends in one."""
    import av

    good = bad = 0
    for packet in file.demux(file.streams.audio[0]):
        try:
            frames = packet.decode()
        except MemoryError:
            raise
        except av.FFmpegError:
            bad += 1
            if bad > _FORGIVEN_PACKETS + good // 10:
                sys.exit(Fault.DAMAGED)
        else:
            good += len(frames)
            yield from frames
    if good <= bad:
        sys.exit(Fault.DAMAGED if bad else Fault.NO_SOUND)


def _resampled(data: bytes, most_s: float) -> Iterator["AudioFrame"]:
    import av

    def form_of(frame: "AudioFrame") -> tuple[str, str, int]:
        return frame.format.name, frame.layout.name, frame.sample_rate

    samples = 0
    with _open(data) as file:
        # Files that were joined may change their rate or their channels midway.
        for _, frames in itertools.groupby(_decoded(file), form_of):
            resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE, frame_size=SAMPLE_RATE)
            for frame in itertools.chain(frames, [None]):
                for second in resampler.resample(frame):
                    samples += second.samples
                    if samples > (most_s + 1) * SAMPLE_RATE:  # the packets may have lied
                        sys.exit(Fault.TOO_LONG)
                    yield second


def _write_opus(frames: Iterator["AudioFrame"], output: BinaryIO, most_bit_rate: float) -> None:
    import av

    if most_bit_rate < _WORST_BIT_RATE:
        sys.exit(Fault.TOO_LARGE)
    options = {"vbr": "constrained", "compression_level": "1", "frame_duration": "60"}
    with av.open(output, "w", format="ogg") as file:
        stream = file.add_stream("libopus", SAMPLE_RATE, options, layout="mono")
        stream.bit_rate = int(min(most_bit_rate, _BEST_BIT_RATE))
        for frame in frames:
            frame.pts = None
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
