"""The real engines identify a model as its file does, so that its cards work together."""

from tests.support.gguf import write_encoder
from tests.support.kinds import CTX
from tests.support.waiting import until
from tokenroom_boxagent.files.fingerprint import identify
from tokenroom_boxagent.files.model_files import ModelFiles


async def identity_on(cluster, node, **settings):
    box = (await cluster.own_box(node, **settings)).box
    await until(lambda: box.cards and box.cards[0].warm)
    return box.cards[0].identity


async def test_a_chat_model_is_the_same_on_llama_server_and_on_ollama(
    cluster, real, llama_server, ollama
):
    await cluster.relay()
    from_file = identify(ModelFiles([real.model]), embeds=False)
    on_llama = await identity_on(cluster, "a", engines=[llama_server.url])
    on_ollama = await identity_on(cluster, "b", engines=[ollama.url])
    assert (from_file.layers, from_file.width, bool(from_file.norm_digest)) == (30, 576, True)
    assert (on_llama.width, on_ollama.layers) == (576, 30)
    assert not any(map(from_file.differs_from, (on_llama, on_ollama)))


async def test_an_embedding_model_is_the_same_on_our_llama_server_and_on_ollama(
    cluster, real, ollama, tmp_path
):
    await cluster.start(boxes=0)
    path = write_encoder(tmp_path / "e.gguf", CTX)
    ollama.create("same", path.read_bytes())
    settings = {"models": [f"e={path}"], "llama_server": real.llama_server, "threads": 1}
    ours = await identity_on(cluster, "a", **settings)
    box = (await cluster.own_box(engines=[f"{ollama.url}?model=same"])).box
    await cluster.order("load", model="e", source="same", gpu="ollama")
    await cluster.serving(2, "e")
    theirs = box.cards[0].identity
    assert theirs.sha256 == identify(ModelFiles([path]), embeds=True).sha256
    assert (bool(ours.sample and theirs.sample), ours.differs_from(theirs)) == (True, False)
