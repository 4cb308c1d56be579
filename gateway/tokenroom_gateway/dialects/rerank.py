"""Reads and answers a rerank request. One form serves Cohere's, Jina's and llama.cpp's clients."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import read_body
from tokenroom_gateway.dialects.encoding import new_id, to_json
from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_gateway.reply import card_headers, json_response, run_work
from tokenroom_protocol.work.base import BYTES_PER_TOKEN
from tokenroom_protocol.work.rerank import RerankRequest, RerankResult


async def _rerank(request: Request) -> Response:
    body = await read_body(request)
    field = body["documents"] or body["texts"] or body["documents"]
    documents, top_n = list(field), body["top_n"] or body["top_k"]
    if top_n.integer(1) < 1:
        raise top_n.invalid("should be at least 1")
    with_documents = (body["return_documents"] or body["return_text"]).flag()
    result = await run_work(request, _read_request(body, field))
    best = result.ranking[: top_n.integer(len(documents))]
    if field.path == "texts":  # the form of Hugging Face's server, which llama.cpp also speaks
        answer: object = [
            {"index": n, "score": result.scores[n]} | _if(with_documents, text=documents[n].value)
            for n in best
        ]
    else:
        entries = [
            {"index": n, "relevance_score": result.scores[n]}
            | _if(with_documents, document=_as_object(documents[n]))
            for n in best
        ]
        # Continue's `openai` provider reads them under Voyage's name, `data`.
        answer = _envelope(result) | {"results": entries, "data": entries}
    return json_response(answer, 200, card_headers(result))


def _read_request(body: JsonField, documents: JsonField) -> RerankRequest:
    names = dict.fromkeys(name.text() for name in body["rank_fields"])
    rank_fields = {name: place for place, name in enumerate(names)}
    texts = [_text_of(document, rank_fields) for document in documents]
    if limit := body["max_tokens_per_doc"]:
        if limit.integer() < 1:
            raise limit.invalid("should be at least 1")
        texts = [text[: limit.integer() * BYTES_PER_TOKEN] for text in texts]
    query = body["query"]
    fields = {
        "model": body["model"] if body["model"].value else None,
        "query": query["text"] if isinstance(query.value, dict) else query,
        "rerank": JsonField(texts, documents.path),
        "truncate": body["truncate"] or body["truncation"],
    }
    return validate(RerankRequest, fields)


def _text_of(document: JsonField, rank_fields: dict[str, int]) -> str:
    """Return what is to be scored: a string, an object's `text`, or the fields that are named."""
    if not isinstance(document.value, dict):
        return document.text()
    if rank_fields in ({}, {"text": 0}):
        return document["text"].text()
    names = sorted(filter(rank_fields.__contains__, document.value), key=rank_fields.__getitem__)
    named = {name: document[name].value for name in names if document[name]}
    return "\n".join(
        f"{name}: {value if isinstance(value, str) else to_json(value).decode()}"
        for name, value in named.items()
    )


def _as_object(document: JsonField) -> Json:
    return document.value if isinstance(document.value, dict) else {"text": document.value}


def _if(condition: bool, **fields: object) -> Json:
    return fields if condition else {}


def _envelope(result: RerankResult) -> Json:
    tokens = result.usage.prompt_tokens
    return {
        "id": new_id("rerank-"),
        "object": "list",
        "model": result.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }


ROUTES = [
    Route(path, _rerank, methods=["POST"])
    for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking")
]
