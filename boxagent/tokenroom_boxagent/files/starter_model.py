"""Converts the starter model, which is published only as safetensors, to a Q8_0 GGUF file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tokenroom_boxagent.files import huggingface
from tokenroom_boxagent.files.download_folder import (
    STARTER_FILES,
    STARTER_FOLDER,
    STARTER_PARTIAL,
    DownloadFolder,
)
from tokenroom_boxagent.system.threads import Progress

_TASK = "Writing the starter model as GGUF"
_QUANT = gguf.GGMLQuantizationType.Q8_0

Tensor = NDArray[np.float32]


def build(repo: str, download: DownloadFolder, progress: Progress) -> None:
    published, partial = download.path / STARTER_FOLDER, download.path / STARTER_PARTIAL
    target = download.path / f"{repo.partition('/')[2]}-Q8_0.gguf"
    if target.exists():  # whoever put it there, it is not ours to overwrite
        download.expect([target.name])
        return
    files = [huggingface.describe(repo, name, progress) for name in STARTER_FILES]
    huggingface.download(files, published, progress)
    config, tokenizer, tokenizer_config = (
        json.loads((published / name).read_bytes()) for name in STARTER_FILES[:3]
    )
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_name(repo.partition("/")[2])
    _add_shape(writer, config)
    _add_tokenizer(writer, config, tokenizer, tokenizer_config["chat_template"])
    _add_weights(writer, config, published / STARTER_FILES[3], progress)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with partial.open("rb") as written:
        os.fsync(written.fileno())
    download.keep(partial, target)
    download.delete(download.unfinished_files())


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any], template: str
) -> None:
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.__getitem__)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def _add_weights(
    writer: gguf.GGUFWriter, config: dict[str, Any], weights: Path, progress: Progress
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    done, total = 0, weights.stat().st_size
    for name, tensor in _read_bfloat16(weights):
        if head_count := heads.get(name.split(".")[-2]):
            tensor = _interleave_halves(tensor, head_count)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        assert gguf_name is not None
        if tensor.ndim == 1:  # norm weights stay F32
            writer.add_tensor(gguf_name, tensor)
        else:
            writer.add_tensor(gguf_name, gguf.quantize(tensor, _QUANT), raw_dtype=_QUANT)
        done += tensor.nbytes // 2
        progress(_TASK, done, total)
    progress(_TASK, total, total)


def _read_bfloat16(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor as float32. The safetensors library would need PyTorch for that."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            file.seek(8 + header_bytes + start)
            halves = np.frombuffer(file.read(end - start), dtype="<u2")
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def _interleave_halves(rows: Tensor, head_count: int) -> Tensor:
    """Reorder rows for RoPE: Transformers pairs a head's halves, llama.cpp neighbours."""
    by_half = rows.reshape(head_count, 2, -1, rows.shape[1])
    return np.stack([by_half[:, 0], by_half[:, 1]], axis=2).reshape(rows.shape)
