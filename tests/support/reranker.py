"""Writes a small real reranker as GGUF. It is published only as safetensors."""

import json

import gguf
import numpy as np
from filelock import FileLock
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPO = "cross-encoder/ms-marco-MiniLM-L6-v2"
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_MARKERS = {"pad": "[PAD]", "unk": "[UNK]", "bos": "[CLS]", "eos": "[SEP]", "sep": "[SEP]"}


def converted(cache):
    """Return the file, which is made once. Like many in the wild, its header names no pooling."""
    path = cache / "test-reranker" / "ms-marco-MiniLM-L6-v2.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            names = ("config.json", "tokenizer.json", "model.safetensors")
            files = [hf_hub_download(REPO, name, local_dir=path.parent) for name in names]
            _write(path.with_suffix(".partial"), *files)
            path.with_suffix(".partial").rename(path)
    return path


def _write(path, config_file, tokenizer_file, weights_file):
    with open(config_file) as config, open(tokenizer_file, "rb") as tokenizer:  # noqa: PTH123
        shape, ids = json.load(config), json.load(tokenizer)["model"]["vocab"]
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_layer_norm_eps(shape["layer_norm_eps"])
    writer.add_causal_attention(False)
    _add_vocabulary(writer, ids)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, shape["num_hidden_layers"])
    for name, tensor in load_file(weights_file).items():
        part, _, kind = name.removeprefix("bert.").rpartition(".")
        if kind != "position_ids":
            target = _HEAD.get(part) or names.get_name(part)
            writer.add_tensor(f"{target}.{kind}", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, ids):
    def spelled(token):  # llama.cpp marks a word's start, where BERT marks its later parts
        if token.startswith("[") and token.endswith("]"):
            return token
        return token[2:] if token.startswith("##") else f"\u2581{token}"

    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(list(map(spelled, tokens)))
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_token_types([kinds[token in _MARKERS.values()] for token in tokens])
    writer.add_token_type_count(2)
    for name, token in _MARKERS.items():
        getattr(writer, f"add_{name}_token_id")(ids[token])
