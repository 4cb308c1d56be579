import gguf
import numpy as np

from tokenroom_boxagent.files.download_folder import DownloadFolder

WIDTH = 32


def write_gguf(path, architecture="llama", **fields):
    """A sound GGUF header with two tensors. No real engine can load it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    shape = {"context_length": 8192, "block_count": 2, "embedding_length": 64}
    shape |= {"attention.head_count": 4} | {k.replace("__", "."): v for k, v in fields.items()}
    for name, value in shape.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{name}", value)
    writer.add_token_list(["a", "b"])
    for name in ("first", "second"):
        writer.add_tensor(name, np.ones(1024, np.float32))
    _write(writer)
    return path


def write_download(path):
    """Writes a model together with the record that says that tokenroom downloaded it."""
    DownloadFolder(path.parent, None).keep(write_gguf(path.with_suffix(".new")), path)


def write_encoder(path, ctx):
    """A one-layer BERT with random weights, which real engines load. It knows `word` and `a`."""
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(ctx)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    special, words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], ["\u2581word", "\u2581a"]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(special + words)
    writer.add_token_types([gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.NORMAL] * 2)
    writer.add_token_type_count(2)
    for number, name in enumerate(["pad", "unk", "bos", "sep", "mask"]):
        getattr(writer, f"add_{name}_token_id")(number)
    writer.add_eos_token_id(3)
    shapes = {"token_embd.weight": (7, WIDTH), "token_types.weight": (2, WIDTH)}
    shapes["position_embd.weight"] = (ctx, WIDTH)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        shapes |= {f"blk.0.{name}.weight": (WIDTH, WIDTH), f"blk.0.{name}.bias": (WIDTH,)}
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.standard_normal(shape, np.float32))
    _write(writer)
    return path


def write_llama(path, ctx=4096, experts=0):
    """A small decoder with random weights, which real engines load. It writes nonsense, quickly."""
    width, wide, layers, words = 64, 1024, 8, ["<unk>", "<s>", "</s>"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(ctx)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(wide)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words + [f"<0x{byte:02X}>" for byte in range(256)])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (width, width))
    layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
    dense = {"ffn_gate": (wide, width), "ffn_up": (wide, width), "ffn_down": (width, wide)}
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
        layer["ffn_gate_inp"] = (experts, width)
        dense = {f"{name}_exps": (experts, *shape) for name, shape in dense.items()}
    shapes = {"token_embd": (259, width), "output_norm": (width,), "output": (259, width)}
    for number in range(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in (layer | dense).items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, np.float32) / 8
        if name == "output":
            weights[3 + 127 :] = 0  # so that it writes whole characters
        writer.add_tensor(f"{name}.weight", weights)
    _write(writer)
    return path


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
