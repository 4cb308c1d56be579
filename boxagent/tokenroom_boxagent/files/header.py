"""Reads what a GGUF says about itself. The gguf library would take seconds over the vocabulary."""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenroom_protocol.errors import SetupError

_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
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
    pooling: str | None = None
    """How it makes one vector of a text's tokens. Only embedding models and rerankers say."""
    causal: bool = True
    """False for an encoder, which reads a whole text at once and cannot write."""


def read_shape(path: Path) -> ModelShape:
    """Raises, with the reason, if the file is not a whole model."""
    fields = read_fields(path)
    architecture = fields.get("general.architecture")
    if architecture in (None, "clip") or fields.get("general.type") in ("adapter", "mmproj"):
        raise SetupError(f"{path.name} is a projector, an adapter or a later part, not a model.")
    return shape_of(fields)


def shape_of(fields: dict[str, Any]) -> ModelShape:
    architecture = fields.get("general.architecture")

    def figure(name: str) -> int:
        value = fields.get(f"{architecture}.{name}")
        value = max(value, default=0) if isinstance(value, list) else value
        return value if isinstance(value, int) and value > 0 else 0

    kv_heads = fields.get(f"{architecture}.attention.head_count_kv")
    heads = figure("attention.head_count")
    if isinstance(kv_heads, list):
        kv_heads_in_all = int(sum(kv_heads))
    else:
        kv_heads_in_all = figure("block_count") * (figure("attention.head_count_kv") or heads)
    head_size = figure("embedding_length") // heads if heads else 0
    width = (figure("attention.key_length") or head_size) + (
        figure("attention.value_length") or head_size
    )
    # Sliding-window and recurrent layers do not grow with the context.
    every = _FULL_LAYER_EVERY if figure("attention.sliding_window") else 1
    every = figure("full_attention_interval") or every
    is_encoder = any(part in str(architecture) for part in _ENCODERS)
    causal = bool(fields.get(f"{architecture}.attention.causal", not is_encoder))
    kv_bytes = kv_heads_in_all * width * _KV_VALUE_BYTES // every if causal else 0
    return ModelShape(
        figure("context_length"), kv_bytes, _POOLINGS.get(figure("pooling_type")), causal
    )


def read_fields(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SetupError(f"{path.name} is not a GGUF model.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Reader(data).header()
            except (struct.error, KeyError, ValueError, OverflowError):
                raise SetupError(f"{path.name} is cut short or damaged. Get it again.") from None


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 4

    def header(self) -> dict[str, Any]:
        _, tensor_count, field_count = self._take("IQQ")
        fields = {}
        for _ in range(field_count):
            name = self._string()
            if not name:  # a run of zeros would otherwise read as endless empty fields
                raise ValueError
            fields[name] = self._value(self._take("I")[0])
        last_tensor_at = 0
        for _ in range(tensor_count):
            name, (dimensions,) = self._string(), self._take("I")
            if not name or dimensions > 8:
                raise ValueError
            last_tensor_at = max(last_tensor_at, self._take(f"{dimensions}QIQ")[-1])
        if tensor_count and self._at + last_tensor_at >= len(self._data):
            raise ValueError
        return fields

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values

    def _string(self) -> str:
        (length,) = self._take("Q")
        start, self._at = self._at, self._at + length
        return self._data[start : min(self._at, start + 256)].decode(errors="replace")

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
                self._at += 8 + struct.unpack_from("<Q", self._data, self._at)[0]
        elif count <= _KEPT_ITEMS:
            return list(self._take(f"{count}{_SCALARS[kind]}"))
        else:
            self._at += count * struct.calcsize(_SCALARS[kind])
        return None
