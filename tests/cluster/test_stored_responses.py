"""Responses that a gateway keeps, and the requests that refer to them."""

import openai
import pytest

from tests.support.dialects import WEATHER, openai_sdk, serve
from tests.support.peers import user
from tokenroom_gateway.keys import KeyStore

ASK = {"model": "m", "tools": [{"type": "function", **WEATHER}]}


async def test_references_and_a_previous_response_give_the_prompt_of_a_full_replay(cluster):
    _, engine = await serve(cluster)
    responses = (await openai_sdk(cluster, strict=True)).responses
    async with responses.stream(input="weather?", instructions="Once.", **ASK) as events:
        first = await events.get_final_response()
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "sun"} for c in calls
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for request in (
        {"input": [*user("weather?"), *first.output, *results]},
        {"input": [*user("weather?"), *references, *results]},
        {"input": results, "previous_response_id": first.id},
    ):
        second = await responses.create(**request, **ASK)
        assert engine.requests[-1]["messages"] == engine.requests[1]["messages"]
    assert (second.previous_response_id, await responses.retrieve(second.id)) == (first.id, second)

    await responses.delete(first.id)
    third = await responses.create(input="more", previous_response_id=second.id, **ASK)
    texts = [turn["content"] for turn in engine.requests[-1]["messages"]]
    assert texts == ["weather?", "Let me look.", "sun", "sun", "sun", "more"]
    counted = await responses.input_tokens.count(
        model="m", input="x", previous_response_id=third.id
    )
    assert counted.input_tokens > 6
    listed = [item async for item in responses.input_items.list(third.id, limit=2, order="asc")]
    assert (listed[0].content[0].text, len({item.id for item in listed})) == ("weather?", 9)
    assert (await responses.input_items.list(third.id)).data == listed[::-1]
    again = await responses.create(model="m", input=[{"id": listed[-1].id}])
    assert again.output_text == "more"


async def test_what_is_not_kept_for_a_key_gives_openais_errors(cluster):
    cluster.limit(stored_response_bytes=60_000, frame_bytes=200_000)
    secrets = [KeyStore(cluster.home).add(name, [], None) for name in ("own", "other")]
    http, _ = await serve(cluster)
    own, other = [(await openai_sdk(cluster, secret)).responses for secret in secrets]
    kept = await own.create(model="m", input="x" * 10_000)
    unkept = await own.create(model="m", input="hi", store=False)
    too_large = await own.create(model="m", input="x" * 40_000)
    deleted = await own.create(model="m", input="hi")
    await own.delete(deleted.id)
    assert [response.store for response in (kept, unkept, too_large)] == [True, False, False]
    for asker, response in [(other, kept), (own, unkept), (own, too_large), (own, deleted)]:
        for route in (asker.retrieve, asker.delete, asker.input_items.list):
            with pytest.raises(openai.NotFoundError, match=f"with id '{response.id}' not found"):
                await route(response.id)
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            await asker.create(model="m", input=[{"id": response.output[0].id}])
        with pytest.raises(openai.BadRequestError) as refused:
            await asker.create(model="m", input="hi", previous_response_id=response.id, stream=True)
        assert refused.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="frame_bytes"):
        await own.create(model="m", input=[{"id": kept.output[0].id}] * 30)
    compact = await http.post("/v1/responses/compact", headers={"x-api-key": secrets[0]})
    assert (compact.status, "is not served" in await compact.text()) == (404, True)
