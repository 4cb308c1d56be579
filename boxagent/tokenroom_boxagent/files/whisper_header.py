"""Reads a Whisper model in whisper.cpp's format, which is older than GGUF.

The file has a header, a filter bank, a vocabulary, and then tensors until its end.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tokenroom_protocol.errors import SetupError

_MAGIC = b"lmgg"  # other old models of ggml have it too, so the sizes must also be Whisper's
_HEADER = struct.Struct("<4s11i")
_MOST_TENSORS = 4096


@dataclass(frozen=True)
class WhisperShape:
    width: int
    heads: int
    encoder_layers: int
    decoder_layers: int

    @property
    def translates(self) -> bool:
        """False for turbo and the distilled models, whose short decoders never learnt it."""
        return self.decoder_layers >= self.encoder_layers

    @property
    def tensors(self) -> int:
        return 11 + 15 * self.encoder_layers + 24 * self.decoder_layers


def shape_in(start: bytes) -> WhisperShape | None:
    """Return the shape in a file's first bytes, or None if they are not a Whisper model's."""
    if len(start) < _HEADER.size:
        return None
    magic, _, positions, width, heads, layers, _, _, _, decoder_layers, mels, _ = (
        _HEADER.unpack_from(start)
    )
    shape = WhisperShape(width, heads, layers, decoder_layers)
    is_sane = min(positions, width, heads, layers, decoder_layers) > 0 and mels in (80, 128)
    return shape if magic == _MAGIC and is_sane and shape.tensors <= _MOST_TENSORS else None


def shape_of(path: Path) -> WhisperShape | None:
    with path.open("rb") as file:
        return shape_in(file.read(_HEADER.size))


def check_whole(path: Path, shape: WhisperShape) -> None:
    """Raise unless all tensors are there. whisper.cpp would start without, and hear nonsense."""
    from gguf import GGML_QUANT_SIZES

    with path.open("rb") as file:
        try:
            file.seek(_HEADER.size)
            file.seek(4 * math.prod(_sizes(file, 2)), os.SEEK_CUR)
            for _ in range(_sizes(file, 1)[0] % 2**20):
                file.seek(_sizes(file, 1)[0], os.SEEK_CUR)
            for _ in range(shape.tensors):
                dimensions, name_bytes, kind = _sizes(file, 3)
                block_values, block_bytes = GGML_QUANT_SIZES[kind]  # type: ignore[index]
                values = math.prod(_sizes(file, min(dimensions, 4)))
                file.seek(name_bytes + values // block_values * block_bytes, os.SEEK_CUR)
            is_whole = file.tell() <= path.stat().st_size
        except (struct.error, KeyError, ValueError, OverflowError, OSError):
            is_whole = False
    if not is_whole:
        raise SetupError(f"{path.name} is cut short or damaged. Get it again.")


def _sizes(file: BinaryIO, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}I", file.read(4 * count))
