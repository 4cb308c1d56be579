"""Computes a model's identity from its GGUF files, so that boxes can tell models apart."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenroom_boxagent.files import gguf_header
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.quant_names import quant_of
from tokenroom_protocol.identity import LABEL_CHARS, RANK_POOLING, ModelIdentity
from tokenroom_protocol.text import shorten


def identify(files: ModelFiles, embeds: bool, pooling: str | None = None) -> ModelIdentity:
    """Return the identity of the model in these files. It blocks, so call it in a thread.

    An embedding model or a reranker is hashed whole. Of a chat model, only a few kilobytes beyond
    the header are read.
    """
    fields = gguf_header.read_fields(files.parts[0])
    label = shorten(files.parts[0].name, LABEL_CHARS)
    quant = quant_of(files.parts[0].name, fields)
    if pooling == RANK_POOLING:
        return ModelIdentity(label=label, quant=quant, sha256=_sha256(files.parts), pooling=pooling)
    if embeds:
        return ModelIdentity(
            label=label,
            quant=quant,
            sha256=_sha256(files.parts),
            pooling=pooling,
            dimensions=_size(fields, "embedding_length_out") or _size(fields, "embedding_length"),
        )
    return ModelIdentity(
        label=label,
        quant=quant,
        architecture=shorten(str(fields.get("general.architecture")), 64),
        norm_digest=_norm_digest(files.parts),
    ).completed_by(sizes_in(fields))


def sizes_in(fields: Mapping[str, Any]) -> ModelIdentity:
    """Return the sizes of a chat model, from the fields of its GGUF header.

    The header's names are not used: each quantiser spells them in its own way.
    """
    # Some conversions keep the extra layers that predict several tokens at once, and some do not.
    layers = (_size(fields, "block_count") or 0) - (_size(fields, "nextn_predict_layers") or 0)
    return ModelIdentity(
        layers=layers if layers > 0 else None,
        width=_size(fields, "embedding_length"),
        feed_forward=_size(fields, "feed_forward_length"),
        heads=_size(fields, "attention.head_count"),
        experts=_size(fields, "expert_count"),
    )


def _size(fields: Mapping[str, Any], name: str) -> int | None:
    value = fields.get(f"{fields.get('general.architecture')}.{name}")
    return value if type(value) is int and 0 < value < 2**32 else None


def _sha256(parts: list[Path]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)  # one digest runs over all the parts
    return digest.hexdigest()


def _norm_digest(parts: list[Path]) -> str | None:
    """Hash the output norm, which tells fine-tunes apart and which quantisers leave alone."""
    for part in parts:
        if weights := gguf_header.read_tensor(part, "output_norm.weight"):
            return hashlib.sha256(weights).hexdigest()[:16]
    return None
