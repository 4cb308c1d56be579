"""Writes OpenAI's whisper-tiny, which is published as safetensors, as a file for whisper.cpp."""

import json
import struct
from pathlib import Path

import numpy as np
from filelock import FileLock

REPO = "openai/whisper-tiny"
SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
    "num_mel_bins",
)
# From the names in Transformers to OpenAI's own, which whisper.cpp uses. The order matters.
RENAMES = {
    "model.": "",
    ".layers.": ".blocks.",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def integers(*values):
    return struct.pack(f"<{len(values)}i", *values)


def header(sizes, filters, tokens):
    """All that comes before the tensors, for a model in 16 bits."""
    start = b"lmgg" + integers(*sizes, 1, *filters.shape) + filters.astype("<f4").tobytes()
    return start + integers(len(tokens)) + b"".join(integers(len(t)) + t for t in tokens)


def tensor(name, values):
    for theirs, ours in RENAMES.items():
        name = name.replace(theirs, ours)
    is_half = values.ndim > 1 and "positional" not in name
    if ".conv" in name and values.ndim == 1:
        values = values[:, None]
    shape = integers(values.ndim, len(name), is_half, *reversed(values.shape))
    return shape + name.encode() + values.astype("<f2" if is_half else "<f4").tobytes()


def converted(cache):
    """Fetched and converted once."""
    from gguf.vocab import bytes_to_unicode
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    target = cache / "test-whisper" / "ggml-tiny.bin"
    target.parent.mkdir(parents=True, exist_ok=True)

    def fetch(name):
        return Path(hf_hub_download(REPO, name, cache_dir=target.parent / "published"))

    def read(name):
        return json.loads(fetch(name).read_bytes())

    with FileLock(f"{target}.lock"):
        if not target.exists():
            config, vocabulary = read("config.json"), read("vocab.json")
            filters = np.array(read("preprocessor_config.json")["mel_filters"])
            byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
            words = sorted(vocabulary, key=vocabulary.get)
            tokens = [bytes(map(byte_of.get, word)) for word in words]
            unfinished = target.with_suffix(".part")
            with unfinished.open("wb") as file:
                file.write(header([config[name] for name in SIZES], filters, tokens))
                for name, values in load_file(fetch("model.safetensors")).items():
                    file.write(tensor(name, values))
            unfinished.rename(target)
    return target
