"""Cuts a recording into windows that Whisper reads at once, and finds the silent ones.

Whisper invents words for silence, so that must never reach it.
"""

from dataclasses import dataclass
from typing import Any

from tokenroom_common.audio_decoder import SAMPLE_BYTES, SAMPLE_RATE

BYTES_PER_S = SAMPLE_RATE * SAMPLE_BYTES
WINDOW_BYTES = 29 * BYTES_PER_S  # Whisper reads 30 s

_STEP_SAMPLES = SAMPLE_RATE // 10
_STEP_BYTES = _STEP_SAMPLES * SAMPLE_BYTES
_EARLIEST_CUT = 190  # in steps, as are the next two
_PAUSE = 3
_MARGIN = 5
_AUDIBLE = 20  # 64 dB below full scale
# Speech rises and falls, even over loud noise. Hiss and hum do not.
_LEAST_SWING = 1.5


@dataclass(frozen=True)
class Window:
    size: int
    """How many bytes of the recording it covers."""
    sound: bytes
    """Its samples, without the silence around them. Empty if all of it is silent."""
    sound_at: int = 0
    """How many bytes of silence come first."""


def first_window(samples: bytes) -> Window:
    """Return the window that these samples start with. If more may follow, it ends in a pause."""
    import numpy as np

    whole_steps = len(samples) // _STEP_BYTES
    steps = np.frombuffer(samples, np.int16, whole_steps * _STEP_SAMPLES).reshape(-1, _STEP_SAMPLES)
    levels: Any = steps.std(axis=1, dtype=np.float32)
    if len(samples) >= WINDOW_BYTES:
        pauses = np.convolve(levels[_EARLIEST_CUT:], np.ones(_PAUSE), "valid")
        latest_quietest = len(pauses) - 1 - int(pauses[::-1].argmin())
        cut = _EARLIEST_CUT + latest_quietest + _PAUSE // 2 + 1
        levels, samples = levels[:cut], samples[: cut * _STEP_BYTES]
    audible = np.flatnonzero(levels > _AUDIBLE)
    if not audible.size or levels.max() < _LEAST_SWING * np.percentile(levels, 10):
        return Window(len(samples), b"")
    start = max(int(audible[0]) - _MARGIN, 0) * _STEP_BYTES
    end = (int(audible[-1]) + 1 + _MARGIN) * _STEP_BYTES
    return Window(len(samples), samples[start:end], start)
