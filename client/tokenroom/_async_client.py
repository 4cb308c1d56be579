"""The asyncio client."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from tokenroom._async_stream import AsyncStream
from tokenroom._room_backend import RoomBackend
from tokenroom_common.link import WebSocketLink
from tokenroom_common.setting_sources import SettingValue
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.chat import ChatRequest, ChatResult
from tokenroom_protocol.work.count import CountRequest, CountResult
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult

Messages = str | Sequence[Mapping[str, Any]]


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of `chat` and `stream`. They mean what they do in OpenAI's API."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    seed: int | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: str | None


class AsyncClient:
    """One connection to a room, for any number of requests at once. Open it with `async with`.

    An argument left out comes from the settings, so beside `tokenroom up` none is needed. The
    settings' aliases and default model apply too.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
    ) -> None:
        arguments = {
            "rvs_url": SettingValue(url, "argument `url`"),
            "rvs_token": SettingValue(token and [token], "argument `token`"),
            "rvs_ca_file": SettingValue(ca_file, "argument `ca_file`"),
            "limits": SettingValue(limits, "argument `limits`"),
        }
        self._settings = RoomSettings.load({k: v for k, v in arguments.items() if v.value})
        self._aliases = self._settings.model_aliases
        self._open: tuple[RoomBackend, asyncio.Task[None]] | None = None

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise RuntimeError("This client is already open.")
        room = RoomBackend(WebSocketLink(self._settings, Role.CLIENTS), self._settings.limits)
        running, tried = (
            asyncio.create_task(room.stay_connected()),
            asyncio.create_task(room.tried.wait()),
        )
        self._open = (room, running)
        try:
            await asyncio.wait([running, tried], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
            if room.down:
                raise UnreachableError(room.down.reason)
        except BaseException:
            tried.cancel()
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the requests that are still running, and disconnect."""
        if self._open is not None:
            (room, running), self._open = self._open, None
            room.close()
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def models(self) -> list[ModelInfo]:
        """Return the loaded models, each with its context size and its cards."""
        return await self._room().models()

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> ChatResult:
        """Return the whole answer to a prompt, or to messages in OpenAI's format."""
        return await self._room().run(self._chat(messages, options, stream=False))

    def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncStream:
        """Stream an answer: `async with client.stream(...) as stream`."""
        return AsyncStream(self._room(), self._chat(messages, options, stream=True))

    async def embed(
        self, texts: str | Sequence[str], *, model: str | None = None, dimensions: int | None = None
    ) -> EmbedResult:
        """Return one vector for each text, from a card that holds an embedding model."""
        fields = {"model": model and self._aliases.exact(model), "dimensions": dimensions}
        request = EmbedRequest.from_payload(
            fields | {"embed": [texts] if isinstance(texts, str) else list(texts)}
        )
        return await self._room().run(request)

    async def count_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> CountResult:
        """Count the tokens that `chat` would send, without waiting for a free slot."""
        chat = self._chat(messages, options, stream=False)
        return await self._room().run(CountRequest(count=chat))

    def _room(self) -> RoomBackend:
        if self._open is None:
            raise RuntimeError("This client is not open: use `async with AsyncClient() as client`.")
        return self._open[0]

    def _chat(self, messages: Messages, options: ChatOptions, *, stream: bool) -> ChatRequest:
        if unknown := sorted(options.keys() - ChatOptions.__optional_keys__):
            raise TypeError(f"Unknown option {unknown[0]!r}; tokenroom.ChatOptions lists them.")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        request = ChatRequest.from_payload({**options, "messages": turns, "stream": stream})
        return request.model_copy(update={"model": self._aliases.exact(request.model)})
