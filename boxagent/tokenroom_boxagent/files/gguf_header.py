"""Reads the header of a GGUF file. The gguf library would take seconds over the vocabulary."""

import contextlib
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenroom_protocol.errors import SetupError

_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAGIC, _ALIGNMENT, _F32 = b"GGUF", 32, 0
_LONGEST_VECTOR = 1 << 18
_KEPT_ITEMS = 4096  # enough for a figure per layer
_KV_VALUE_BYTES = 2
# The sparsest pattern in use. Guessing low only costs a rollback; guessing high refuses a load.
_FULL_LAYER_EVERY = 6
_POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_ENCODERS = ("bert", "encoder", "embed")  # parts of the names of such architectures


@dataclass(frozen=True)
class ModelShape:
    trained_ctx: int
    kv_bytes_per_token: int
    """A rough guess, for engines that cannot estimate their own memory."""
    pooling: str | None = None
    """How it makes one vector of a text's tokens. Only embedding models and rerankers say."""
    causal: bool = True
    """False for an encoder, which reads a whole text at once and cannot write."""
    has_experts: bool = False


def read_shape(path: Path) -> ModelShape:
    """Read a model's shape. Raise SetupError if the file is not a whole model."""
    with _opened(path) as (_, header):
        fields = header.fields
    architecture = fields.get("general.architecture")
    if architecture in (None, "clip") or fields.get("general.type") in ("adapter", "mmproj"):
        raise SetupError(f"{path.name} is a projector, an adapter or a later part, not a model.")
    shape = shape_of(fields)
    # Many rerankers were converted without a pooling, and only their scoring head tells.
    return replace(shape, pooling=shape.pooling or "rank") if header.has_classifier else shape


def shape_of(fields: dict[str, Any]) -> ModelShape:
    architecture = fields.get("general.architecture")

    def figure(name: str) -> int:
        value = fields.get(f"{architecture}.{name}")
        value = max(value, default=0) if isinstance(value, list) else value
        return value if isinstance(value, int) and value > 0 else 0

    kv_heads = fields.get(f"{architecture}.attention.head_count_kv")  # may be one for each layer
    heads = figure("attention.head_count")
    if isinstance(kv_heads, list):
        kv_heads_in_all = int(sum(kv_heads))
    else:
        kv_heads_in_all = figure("block_count") * (figure("attention.head_count_kv") or heads)
    head_size = figure("embedding_length") // heads if heads else 0
    width = sum(figure(f"attention.{part}_length") or head_size for part in ("key", "value"))
    # Sliding-window and recurrent layers do not grow with the context.
    every = _FULL_LAYER_EVERY if figure("attention.sliding_window") else 1
    every = figure("full_attention_interval") or every
    is_encoder = any(part in str(architecture) for part in _ENCODERS)
    causal = bool(fields.get(f"{architecture}.attention.causal", not is_encoder))
    kv_bytes = kv_heads_in_all * width * _KV_VALUE_BYTES // every if causal else 0
    pooling = _POOLINGS.get(figure("pooling_type"))
    return ModelShape(
        figure("context_length"), kv_bytes, pooling, causal, figure("expert_count") > 1
    )


def read_fields(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, header):
        return header.fields


def read_tensor(path: Path, name: str) -> bytes | None:
    """Return the data of a small one-dimensional F32 tensor, or None if there is none."""
    with _opened(path) as (data, header):
        if name not in header.vectors:
            return None
        offset, size = header.vectors[name]
        alignment = header.fields.get("general.alignment")
        alignment = alignment if isinstance(alignment, int) and alignment > 0 else _ALIGNMENT
        start = header.size + -header.size % alignment + offset
        return data[start : start + size]


def holds_header(start: bytes, name: str) -> bool:
    """Whether a file's first bytes hold all of its header. Raise if it is not a GGUF."""
    if not start.startswith(_MAGIC):
        raise SetupError(f"{name} is not a GGUF model.")
    try:
        _Header(start)
    except struct.error:
        return False
    except (KeyError, ValueError, OverflowError):
        raise SetupError(f"{name} is damaged.") from None
    return True


class _Header:
    """Parses a header. It raises struct.error if the data ends too soon."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.fields: dict[str, Any] = {}
        self.vectors: dict[str, tuple[int, int]] = {}
        """The offset and size in bytes of each small one-dimensional F32 tensor."""
        self.has_classifier = False
        self.least_data_bytes = 0
        """How much must follow the header for every tensor to begin."""
        self.size = len(_MAGIC)
        """The bytes parsed so far."""
        self._data = data
        _, tensor_count, field_count = self._take("IQQ")
        for _ in range(field_count):
            name, (kind,) = self._string(), self._take("I")
            if not name:  # a run of zeros would otherwise read as endless empty fields
                raise ValueError
            self.fields[name] = self._value(kind)
        for _ in range(tensor_count):
            name, (dimensions,) = self._string(), self._take("I")
            if not name or dimensions > 8:
                raise ValueError
            self.has_classifier |= name.startswith("cls.")
            *lengths, kind, offset = self._take(f"{dimensions}QIQ")
            self.least_data_bytes = max(self.least_data_bytes, offset + 1)
            if kind == _F32 and dimensions == 1 and lengths[0] <= _LONGEST_VECTOR:
                self.vectors[name] = offset, 4 * lengths[0]

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self.size)
        self.size += struct.calcsize("<" + layout)
        return values

    def _string(self) -> str:
        (length,) = self._take("Q")
        start, self.size = self.size, self.size + length
        return self._data[start : min(self.size, start + 256)].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._take(_SCALARS[kind])[0]
        kind, count = self._take("IQ")
        if count > 1 << 24:
            raise ValueError
        if kind == _STRING:
            for _ in range(count):
                self.size += 8 + struct.unpack_from("<Q", self._data, self.size)[0]
        elif count <= _KEPT_ITEMS:
            return list(self._take(f"{count}{_SCALARS[kind]}"))
        else:
            self.size += count * struct.calcsize(_SCALARS[kind])
        return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[mmap.mmap, _Header]]:
    with path.open("rb") as file:
        if file.read(4) != _MAGIC:
            raise SetupError(f"{path.name} is not a GGUF model.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                header = _Header(data)
                if header.size + header.least_data_bytes > len(data):
                    raise ValueError
            except (struct.error, KeyError, ValueError, OverflowError):
                raise SetupError(f"{path.name} is cut short or damaged. Get it again.") from None
            yield data, header
