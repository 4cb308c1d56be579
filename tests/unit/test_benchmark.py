"""The benchmark's client notices a wrong answer."""

import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from benchmarks.compare.card import Card, Spec, answer_to
from benchmarks.compare.clients import Caller, WrongAnswerError
from tests.support.peers import user

WORD = answer_to(user("hi"), 3)[1].encode()


@pytest.mark.parametrize(
    ("stream", "lost"),
    [(True, b""), (False, b""), (True, WORD), (False, WORD), (True, b"[DONE]"), (True, b"stop")],
)
async def test_an_answer_must_be_whole(stream, lost):
    async def lossy_proxy(request):
        answer = await direct.post("/v1/chat/completions", data=await request.read())
        return web.Response(body=(await answer.read()).replace(lost, b""))

    proxy = web.Application()
    proxy.router.add_post("/v1/chat/completions", lossy_proxy)
    async with (
        Client(Server(Card(Spec()).app())) as direct,
        Server(proxy) as server,
        Caller(server.make_url("/"), "key") as caller,
    ):
        with pytest.raises(WrongAnswerError) if lost else contextlib.nullcontext():
            assert WORD.decode() in (await caller.ask(user("hi"), 3, stream)).text
