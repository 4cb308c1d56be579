import gguf
import numpy as np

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


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
