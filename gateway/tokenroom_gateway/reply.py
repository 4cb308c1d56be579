"""Sends an answer to an HTTP client, whole or streamed, and cancels it if the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import quote

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenroom_gateway.agents import dispatch
from tokenroom_gateway.caller import caller_of
from tokenroom_gateway.choices import Choices, run_choices
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.errors import RequestCancelledError, TokenroomError
from tokenroom_protocol.work.base import AnyResult, Delta, OnDelta, Work
from tokenroom_protocol.work.generation import AnyCompletion, Generation

_HEADER_SAFE = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) != "%")
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Answered(Protocol):
    """Anything that tells who answered: a delta, a result, or several choices."""

    @property
    def model(self) -> str: ...
    @property
    def node(self) -> str: ...
    @property
    def gpu(self) -> str: ...
    @property
    def hosted(self) -> str | None: ...
    @property
    def fallback_for(self) -> str | None: ...


T = TypeVar("T")
_Answer = TypeVar("_Answer", bound=Answered)
_Written = TypeVar("_Written", bound=Answered, contravariant=True)
_Run = Callable[[OnDelta | None], Coroutine[Any, Any, _Answer]]


class Writer(Protocol[_Written]):
    """Writes one answer in a dialect: as one JSON body, or as the events of a stream."""

    stream_type: str = "text/event-stream; charset=utf-8"
    headers: Mapping[str, str] = {}
    errors_in_stream: tuple[type[TokenroomError], ...] = ()
    """The errors that a stream reports as an event even when they come before its first token."""
    keepalive_before_start: bytes = b""
    """Needed if clients keep the model that the start names, since a fallback may yet answer."""

    def adapt_to(self, request: Request) -> None:
        """Take note of the client, before anything is written. Most writers need not."""
        return

    def note_fallback(self, model: str) -> None:
        """Name this model from now on, and not the one that was asked for."""
        return

    def write_body(self, result: _Written) -> Json: ...

    def write_start(self, model: str) -> bytes: ...

    def write_delta(self, delta: Delta) -> bytes: ...

    def write_keepalive(self) -> bytes:
        """Return a real event without content: some clients do not count comments as activity."""

    def write_end(self, result: _Written) -> bytes: ...

    def write_error(self, error: TokenroomError) -> bytes: ...


async def answer(
    request: Request, work: Generation[AnyCompletion], writer: Writer[AnyCompletion]
) -> Response:
    """Run a chat or a completion for the request's caller, and return the response."""
    return await _respond(request, work, partial(dispatch.run, caller_of(request), work), writer)


async def answer_choices(
    request: Request,
    prompts: Sequence[Generation[AnyCompletion]],
    count: int,
    writer: Writer[Choices[AnyCompletion]],
) -> Response:
    """The same, with `count` choices for each of several prompts."""
    run = partial(run_choices, caller_of(request), prompts, count)
    return await _respond(request, prompts[0], run, writer)


async def _respond(
    request: Request, work: Generation[Any], run: _Run[_Answer], writer: Writer[_Answer]
) -> Response:
    writer.adapt_to(request)
    if work.stream:
        return _Stream(request, work.model or "", run, writer)
    result = await while_connected(request, run(None))
    if result.fallback_for:
        writer.note_fallback(result.model)
    return json_response(writer.write_body(result), 200, {**card_headers(result), **writer.headers})


async def run_work(request: Request, work: Work[AnyResult]) -> AnyResult:
    """Return the result of work that does not stream. Read the request's body first."""
    return await while_connected(request, dispatch.run(caller_of(request), work))


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Return the work's result, but cancel it if the client leaves."""
    task = asyncio.current_task()
    assert task is not None
    watching = asyncio.create_task(_cancel_on_disconnect(request.receive, task))
    try:
        return await work
    except asyncio.CancelledError:
        if watching.done() and not task.uncancel():  # no one else has cancelled the task
            raise RequestCancelledError("The client left.") from None
        raise
    finally:
        watching.cancel()


class _Stream(Response, Generic[_Answer]):
    """Runs a request, and streams its deltas. The server drops a client that stops reading them."""

    def __init__(
        self, request: Request, model: str, run: _Run[_Answer], writer: Writer[_Answer]
    ) -> None:
        self._caller = caller_of(request)
        self._model = model
        self._run = run
        self._writer = writer
        self._deltas: list[Delta] = []  # no longer than the answer, which boxes bound
        self._loop = asyncio.get_running_loop()
        self._wakeup = self._loop.create_future()  # cheaper for each token than an Event
        """Done after a delta, at the end of the answer, and after `http_quiet_s` of silence."""
        self._sent_at = self._loop.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.create_task(self._run(self._add))
        task.add_done_callback(lambda _: self._wake())
        watching = asyncio.create_task(_cancel_on_disconnect(receive, task))
        self._check_silence()
        try:
            await self._wakeup  # hold the status back, so that an early error can still set it
            if not task.cancelled():
                await self._stream(task, send)
        finally:
            self._timer.cancel()
            watching.cancel()
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _add(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._wake()

    def _wake(self) -> None:
        if not self._wakeup.done():
            self._wakeup.set_result(None)

    def _check_silence(self) -> None:
        # One timer serves the whole stream: a timeout around each wait costs more than its token.
        quiet_s = self._caller.app.limits.http_quiet_s
        if (left_s := self._sent_at + quiet_s - self._loop.time()) <= 0:
            self._wake()
            left_s = quiet_s
        self._timer = self._loop.call_later(left_s, self._check_silence)

    async def _stream(self, task: asyncio.Task[_Answer], send: Send) -> None:
        writer = self._writer
        first: Answered = Delta()
        if self._deltas:
            first = self._deltas[0]
        elif task.done() and not isinstance(task.exception(), writer.errors_in_stream):
            first = task.result()  # or its error, which the app turns into a status
        own = {"content-type": writer.stream_type, **writer.headers}
        headers = _encode_headers(card_headers(first) | own | _UNBUFFERED)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if self._caller.may_fall_back:
            body = await self._start_once_model_is_known(task, send)
        else:
            body = writer.write_start(first.model or self._model)
        while not task.cancelled():
            self._wakeup = self._loop.create_future()
            deltas, self._deltas, done = self._deltas, [], task.done()
            body += b"".join(map(writer.write_delta, deltas))
            if done:
                try:
                    body += writer.write_end(task.result())
                except TokenroomError as error:
                    body += writer.write_error(error)
            body = body or writer.write_keepalive()
            self._sent_at = self._loop.time()
            await send({"type": "http.response.body", "body": body, "more_body": not done})
            if done:
                return
            body = b""
            await self._wakeup

    async def _start_once_model_is_known(self, task: asyncio.Task[_Answer], send: Send) -> bytes:
        """Keep the stream open until some model answers. Return its start, if that is still due."""
        writer, has_started = self._writer, False
        while not (self._deltas or task.done()):
            self._wakeup = self._loop.create_future()
            body = writer.keepalive_before_start
            if not (body or has_started):
                body, has_started = writer.write_start(self._model), True
            body = body or writer.write_keepalive()
            self._sent_at = self._loop.time()
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await self._wakeup
        first: Answered = Delta()
        if self._deltas:
            first = self._deltas[0]
        elif not (task.cancelled() or task.exception()):
            first = task.result()
        if first.fallback_for:
            writer.note_fallback(first.model)
        return b"" if has_started else writer.write_start(first.model or self._model)


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()


def json_response(body: object, status: int = 200, headers: Json | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def card_headers(source: Answered) -> dict[str, str]:
    """Return the headers that name who answered: the box, the card, a fallback and a vendor."""
    names = {"x-aria-node": source.node, "x-aria-gpu": source.gpu}
    if source.fallback_for:
        names["x-tokenroom-fallback"] = source.model
    if source.hosted:
        names["x-tokenroom-hosted"] = source.hosted
    return {header: _quoted(name) for header, name in names.items() if name}


@lru_cache(maxsize=256)
def _quoted(name: str) -> str:
    return quote(name, safe=_HEADER_SAFE)


def add_headers(send: Send, headers: Mapping[str, str]) -> Send:
    """Return an ASGI `send` that adds these headers, as they are when the response starts."""

    def send_with_headers(message: Message) -> Awaitable[None]:  # not async, to keep tokens cheap
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *_encode_headers(headers)]
        return send(message)

    return send_with_headers


def _encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]
