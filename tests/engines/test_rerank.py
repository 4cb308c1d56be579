"""A real reranker, loaded on the box's own llama-server."""

import shutil

import pytest

from tests.conftest import CACHE
from tests.support import reranker
from tokenroom import BadRequestError

PASSAGES = [
    "The Eiffel Tower was finished in 1889.",
    "Berlin has about 3.7 million inhabitants.",
    "Bees make honey from the nectar of flowers.",
    "New York is famous for its museums.",
]
QUESTIONS = ["When was the Eiffel Tower built?", "How many people live in Berlin?"]
QUESTIONS += ["Where does honey come from?"]


async def test_load_knows_a_reranker_and_the_answering_passage_ranks_first(cluster, real, tmp_path):
    (models := tmp_path / "models").mkdir()
    shutil.copy(reranker.converted(CACHE), models / "r.gguf")
    cluster.limit(box_silence_s=10, bridge_silence_s=10)
    await cluster.start(boxes=0)
    await cluster.own_box(model_dir=models, llama_server=real.llama_server, threads=1, cpu_cards=2)
    await cluster.order("load", model="r", source="r.gguf")
    await cluster.serving(1, "r")
    (listed,) = await cluster.ask.models()
    assert (listed.capabilities, listed.size) == (["rerank"], (models / "r.gguf").stat().st_size)

    http = await cluster.gateway()
    for index, question in enumerate(QUESTIONS):
        body = {"model": "r", "query": question, "documents": PASSAGES}
        best, *others = (await (await http.post("/v1/rerank", json=body)).json())["results"]
        assert best["index"] == index
        assert all(1 > best["relevance_score"] > o["relevance_score"] > 0 for o in others)

    too_long = PASSAGES[1] + " It rains." * 400
    assert (await cluster.ask.rerank(QUESTIONS[1], ["", too_long, PASSAGES[2]])).ranking[0] == 1
    body = {"query": "q", "documents": [too_long], "truncate": False}
    error = (await (await http.post("/v1/rerank", json=body)).json())["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents")
    with pytest.raises(BadRequestError, match="cannot chat"):
        await cluster.ask.chat("Hi")

    weights = bytearray((models / "r.gguf").read_bytes())
    weights[-64] ^= 1
    (models / "other.gguf").write_bytes(weights)
    with pytest.raises(BadRequestError, match=r"different reranker\. Their scores cannot be mixed"):
        await cluster.order("load", model="r", source="other.gguf", gpu="cpu1")
