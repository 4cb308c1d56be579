"""Carries one answer to one HTTP client, in any dialect, and cancels it if the client leaves."""

import asyncio
from collections.abc import Coroutine
from typing import Protocol, TypeVar
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenroom_gateway.pace import Pace
from tokenroom_protocol.errors import RequestCancelledError, TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta, Result
from tokenroom_protocol.work.chat import ChatRequest, ChatResult

_HEADER_SAFE = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) != "%")
_Outcome = TypeVar("_Outcome")


class Writer(Protocol):
    """A dialect's wording of one answer."""

    stream_type: str

    def whole(self, result: ChatResult) -> Response: ...

    def refusal(self, error: TokenroomError) -> Response: ...

    def opening(self, model: str) -> bytes: ...

    def piece(self, delta: Delta) -> bytes: ...

    def nothing(self) -> bytes:
        """A real event without content: some clients do not count comments as signs of life."""

    def closing(self, result: ChatResult) -> bytes: ...

    def failure(self, error: TokenroomError) -> bytes: ...


class ChatReply(Response):
    def __init__(
        self,
        backend: Backend,
        request: ChatRequest,
        writer: Writer,
        limits: Limits,
        headers: dict[str, str],
    ) -> None:
        self.raw_headers = []  # whatever is added here goes out with a refusal too
        self._backend = backend
        self._request = request
        self._writer = writer
        self._limits = limits
        self._own_headers = headers
        self._deltas: list[Delta] = []  # no longer than the answer, which boxes bound
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._backend.run(self._request, self._add))
        answer.add_done_callback(lambda _: self._news.set())
        leaving = asyncio.create_task(_until_disconnect(receive))
        leaving.add_done_callback(lambda _: answer.cancel())
        cutoff = asyncio.timeout(None)
        pace = Pace(send, self._limits, self._news.set, cutoff)
        try:
            async with cutoff:
                # The status waits for the first token, so that an overflow is still a 400.
                await self._news.wait()
                while not (self._request.stream or answer.done()):
                    self._news.clear()
                    await self._news.wait()
                if answer.cancelled():
                    return
                refused = answer.done() and answer.exception() and not self._deltas
                if self._request.stream and not refused:
                    await self._stream(answer, pace.send)
                else:
                    await self._whole(answer)(scope, receive, pace.send)
        except TimeoutError:
            pass  # the client stopped reading; returning closes its connection
        finally:
            pace.stop()
            leaving.cancel()
            answer.cancel()
            await asyncio.gather(answer, return_exceptions=True)

    def _add(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._news.set()

    def _whole(self, answer: asyncio.Task[ChatResult]) -> Response:
        try:
            response = self._writer.whole(answer.result())
        except TokenroomError as error:
            response = self._writer.refusal(error)
        else:
            response.headers.update(who_answers(answer.result()) | self._own_headers)
        response.raw_headers += self.raw_headers
        return response

    async def _stream(self, answer: asyncio.Task[ChatResult], send: Send) -> None:
        writer = self._writer
        first: Delta | ChatResult = Delta()
        if self._deltas:
            first = self._deltas[0]
        elif answer.done():
            first = answer.result()
        headers = who_answers(first) | self._own_headers
        headers |= {
            "content-type": writer.stream_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        raw += self.raw_headers
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        body = writer.opening(first.model or self._request.model or "")
        while not answer.cancelled():
            self._news.clear()
            deltas, self._deltas, done = self._deltas, [], answer.done()
            body += b"".join(map(writer.piece, deltas))
            if done:
                try:
                    body += writer.closing(answer.result())
                except TokenroomError as error:
                    body += writer.failure(error)
            body = body or writer.nothing()
            await send({"type": "http.response.body", "body": body, "more_body": not done})
            if done:
                return
            body = b""
            await self._news.wait()


async def while_client_stays(request: Request, work: Coroutine[None, None, _Outcome]) -> _Outcome:
    """For work without a stream. Call it after the body has been read."""
    working = asyncio.create_task(work)
    leaving = asyncio.create_task(_until_disconnect(request.receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise RequestCancelledError("The client left.")
        return working.result()
    finally:
        leaving.cancel()
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def who_answers(source: Delta | Result) -> dict[str, str]:
    names = {"x-aria-node": source.node, "x-aria-gpu": source.gpu}
    return {header: quote(name, safe=_HEADER_SAFE) for header, name in names.items() if name}
