"""When two cards count as holding the same model."""

import hashlib

import gguf
import numpy as np
import pytest

from tests.support.gguf import write_gguf
from tokenroom import ModelError
from tokenroom._embedding_batches import in_batches
from tokenroom_boxagent.files.fingerprint import identify
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_protocol.identity import UNKNOWN, ModelIdentity, sample_of
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult, pack_vector

Q8_0, F16 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.F16


def chat_model(path, name="Tiny", quant=F16, training=0, layers=2, extra_layers=0):
    """Returns the identity of a GGUF whose weights depend only on `training`."""
    random = np.random.default_rng(training)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_block_count(layers + extra_layers)
    if extra_layers:
        writer.add_uint32("llama.nextn_predict_layers", extra_layers)
    writer.add_embedding_length(32)
    matrix = gguf.quantize(random.standard_normal((4, 32), np.float32), quant)
    writer.add_tensor("token_embd.weight", matrix, raw_dtype=quant)
    writer.add_tensor("output_norm.weight", random.standard_normal(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return identify(ModelFiles([path]), embeds=False)


@pytest.mark.parametrize(
    ("changes", "differs"),
    [
        ({"quant": Q8_0, "name": "Tiny Instruct, by another quantiser"}, False),
        ({"extra_layers": 1}, False),
        ({"training": 1}, True),
        ({"layers": 3}, True),
    ],
)
def test_a_chat_model_is_the_same_in_any_quant_but_not_after_training(tmp_path, changes, differs):
    one, other = chat_model(tmp_path / "a.gguf"), chat_model(tmp_path / "b.gguf", **changes)
    assert (one.differs_from(other), other.differs_from(one)) == (differs, differs)
    assert one.sha256 is None


def test_an_embedding_model_is_known_by_its_bytes_and_its_pooling(tmp_path):
    parts = [write_gguf(tmp_path / f"{name}.gguf", "bert") for name in "ab"]
    mean = identify(ModelFiles(parts[:1]), embeds=True, pooling="mean")
    assert mean.sha256 == hashlib.sha256(parts[0].read_bytes()).hexdigest()
    assert not mean.differs_from(identify(ModelFiles(parts[1:]), embeds=True, pooling="mean"))
    assert mean.differs_from(identify(ModelFiles(parts[1:]), embeds=True, pooling="cls"))
    assert mean.differs_from(identify(ModelFiles(parts), embeds=True, pooling="mean"))
    assert mean.differs_from(identify(ModelFiles(parts[:1]), embeds=False))


def test_only_what_is_known_of_both_is_compared():
    from_file = ModelIdentity(architecture="gpt-oss", layers=24, width=2880, norm_digest="ab")
    assert not from_file.differs_from(ModelIdentity(label="other", layers=24, width=2880))
    assert not from_file.differs_from(UNKNOWN)
    assert from_file.differs_from(ModelIdentity(width=4096))


def test_samples_tell_models_of_one_size_apart_and_allow_for_rounding():
    def sampled(vector):
        return ModelIdentity(dimensions=384, sample=sample_of(vector.tolist()))

    one, other, noise = np.random.default_rng(0).standard_normal((3, 384))
    assert not sampled(one).differs_from(sampled(7 * one + 0.2 * noise))
    assert sampled(one).differs_from(sampled(other))
    assert [sample_of(odd) for odd in ([0.0, 0.0], [1.0, None], [float("inf")])] == [None] * 3


@pytest.mark.parametrize("size", [1, 2, 3, 4, 384])
def test_a_result_knows_the_length_of_its_vectors(size):
    assert EmbedResult(embeddings=[pack_vector([1.0] * size)]).dimensions == size


def batches_by(*models):
    """Returns a function that answers each batch with the next of these (dimensions, file)."""
    turns, trace_ids = iter(models), []

    async def embed(batch):
        dimensions, sha256 = next(turns)
        trace_ids.append(batch.trace_id)
        return EmbedResult(
            model="embed",
            node=f"n{len(trace_ids)}",
            embeddings=[pack_vector([1.0] * dimensions)] * len(batch.texts),
            identity=ModelIdentity(sha256=sha256) if sha256 else None,
        )

    return embed, trace_ids


@pytest.mark.parametrize(("old", "new"), [((4, "old"), (4, "new")), ((4, None), (6, None))])
async def test_batches_of_two_models_are_never_joined(old, new):
    request = EmbedRequest(texts=["a"] * 100, trace_id="t")
    embed, trace_ids = batches_by(old, new, new, new)
    result = await in_batches(request, embed)
    assert (result.node, [len(vector) for vector in result.vectors]) == ("n3", [new[0]] * 100)
    assert len(set(trace_ids)) == 4

    with pytest.raises(ModelError, match=r"'n3' and .* 'n4'\. Their vectors cannot be mixed"):
        await in_batches(request, batches_by(old, new, old, new)[0])
