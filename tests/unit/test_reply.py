import asyncio

from tests.support.peers import user
from tokenroom_gateway.dialects.openai.request import read_request
from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.reply import ChatReply
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta


class EndlessAnswer:
    cancelled = False

    async def run(self, request, on_delta):
        on_delta(Delta("one"))
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled = True


async def test_a_client_that_stops_reading_is_dropped_but_a_quiet_answer_is_not():
    backend, sent, never = EndlessAnswer(), [], asyncio.Event()

    async def send(message):
        sent.append(message)
        if len(sent) == 5:
            await never.wait()

    chat, writer = read_request(JsonField({"messages": user("hi"), "stream": True}))
    reply = ChatReply(backend, chat, writer, Limits(http_quiet_s=0.03, http_stall_s=0.02), {})
    await asyncio.wait_for(reply({}, never.wait, send), 30)
    assert [b'"delta":{}' in message["body"] for message in sent[1:]] == [False, True, True, True]
    assert backend.cancelled
