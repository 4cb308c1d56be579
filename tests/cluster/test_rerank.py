"""Reranking on scripted engines: the dialects, failover, and the rule that scores never mix."""

import asyncio
import math

import pytest

from tests.support.engine import score_of
from tests.support.waiting import until

QUERY = "red ripe apples"
DOCUMENTS = ["pears", "red ripe apples", "red cars"]


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


async def serve(cluster, boxes=1):
    await cluster.start(boxes, reranking=True)
    return await cluster.gateway()


async def rerank(http, path="/v1/rerank", **fields):
    response = await http.post(path, json={"query": QUERY} | fields)
    return response.status, await response.json()


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking"])
async def test_results_come_best_first_with_scores_from_0_to_1(cluster, path):
    status, answer = await rerank(await serve(cluster), path, model="m", documents=DOCUMENTS)
    assert (status, answer["model"], answer["usage"]["total_tokens"]) == (200, "m", 5)
    assert (
        answer["results"]
        == answer["data"]
        == [
            {"index": index, "relevance_score": sigmoid(logit)}
            for index, logit in ((1, 3), (2, -1), (0, -3))
        ]
    )


async def test_documents_as_cohere_jina_and_hugging_face_send_them(cluster):
    http = await serve(cluster)
    objects = [{"text": text, "id": text} for text in DOCUMENTS]
    _, answer = await rerank(http, documents=objects, top_n=1, return_documents=True)
    assert answer["results"] == [
        {"index": 1, "relevance_score": sigmoid(3), "document": objects[1]}
    ]
    _, answer = await rerank(http, documents=DOCUMENTS, top_n=9, return_documents=True)
    assert [entry["document"]["text"] for entry in answer["results"]][-1] == "pears"
    records = [{"title": "pears", "body": QUERY}, {"title": "red", "year": 1}]
    _, answer = await rerank(http, documents=records, rank_fields=["title", "year"])
    assert [entry["index"] for entry in answer["results"]] == [1, 0]
    _, answer = await rerank(http, documents=[f"pears {QUERY}"], max_tokens_per_doc=1)
    assert answer["results"][0]["relevance_score"] == sigmoid(-3)
    _, answer = await rerank(http, "/rerank", texts=DOCUMENTS[:2], return_text=True)
    assert answer[0] == {"index": 1, "score": sigmoid(3), "text": DOCUMENTS[1]}


async def test_a_bad_request_names_its_field(cluster):
    http = await serve(cluster)
    for fields, param in [
        ({}, "documents"),
        ({"documents": "one"}, "documents"),
        ({"documents": ["a", 5]}, "documents[1]"),
        ({"documents": [{"image": "x"}]}, "documents[0].text"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": ["a"], "query": ""}, "query"),
        ({"documents": ["a"], "top_n": 0}, "top_n"),
    ]:
        status, answer = await rerank(http, **fields)
        assert (status, answer["error"]["param"]) == (400, param)


async def test_scores_that_an_engine_has_scaled_already_stay_as_they_are(cluster):
    await cluster.start(boxes=0)
    engine = await cluster.engine(reranking=True)
    engine.score_of = lambda query, document: 1 / len(document)
    await cluster.box("b", engine)
    await cluster.serving(1)
    assert (await cluster.ask.rerank("q", ["abcd", "ab"])).scores == [0.25, 0.5]


async def test_a_killed_box_costs_no_score_and_a_cancel_stops_the_engine(cluster):
    await serve(cluster, boxes=2)
    first, second = (box.engine for box in cluster.boxes)
    documents = [f"w{number}" for number in range(70)]  # several batches
    ranking = asyncio.create_task(cluster.ask.rerank("PAUSE w69", documents))
    await until(lambda: first.paused)
    second.go.set()
    await cluster.boxes[0].kill()
    result = await ranking
    assert (result.ranking[0], len(result.scores), result.attempts) == (69, 70, 2)

    second.go.clear()
    ranking = asyncio.create_task(cluster.ask.rerank("PAUSE", documents))
    await until(lambda: second.paused)
    ranking.cancel()
    await until(lambda: not second.paused)


async def test_scores_of_different_weights_never_share_a_name(cluster):
    await serve(cluster)
    twin, other = [await cluster.engine(reranking=True) for _ in range(2)]
    twin.score_of = lambda *texts: 1 / (1 + math.exp(-score_of(*texts) - 0.05))  # another engine
    other.score_of = lambda *texts: score_of(*texts) * 2
    await cluster.box("twin", twin)
    await cluster.serving(2)
    await cluster.box("other", other)

    async def is_left_out():
        (model,) = await cluster.ask.models()
        return [card.state for card in model.cards if card.node == "other"] == ["failed"]

    await until(is_left_out)
    results = await asyncio.gather(*(cluster.ask.rerank(QUERY, DOCUMENTS) for _ in range(12)))
    assert {result.node for result in results} == {"b0", "twin"}


async def test_tokenizing_without_a_model_means_the_one_that_chats(cluster):
    await cluster.start()
    await cluster.box("ranker", models=["r"], reranking=True)
    await cluster.serving(1, "r")
    assert len(await cluster.ask.tokenize("one two")) == 2
