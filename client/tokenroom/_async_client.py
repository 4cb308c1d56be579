"""The asyncio client."""

import asyncio
import os
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from tokenroom._async_stream import AsyncStream
from tokenroom._fallback_watch import FallbackWatch
from tokenroom._fallbacks import run_with_fallbacks
from tokenroom._options import (
    ChatOptions,
    CompletionOptions,
    Messages,
    Prompt,
    Recording,
    TranscriptionOptions,
    chat_request,
    completion_request,
    transcription_request,
)
from tokenroom._room_backend import RoomBackend
from tokenroom_common.link import WebSocketLink
from tokenroom_common.setting_sources import SettingValue
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work
from tokenroom_protocol.work.chat import ChatResult
from tokenroom_protocol.work.count import CountRequest, CountResult
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult
from tokenroom_protocol.work.generation import AnyCompletion, CompletionResult, Generation
from tokenroom_protocol.work.rerank import RerankRequest, RerankResult
from tokenroom_protocol.work.tokenize import TokenizeRequest
from tokenroom_protocol.work.transcription import TranscriptionResult

_Generation = TypeVar("_Generation", bound=Generation[Any])


class AsyncClient:
    """One connection to a room, for any number of requests at once. Open it with `async with`.

    An argument left out comes from the settings, so beside `tokenroom up` none is needed. The
    settings' aliases, fallbacks and default model apply too.
    """

    _watch: FallbackWatch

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
        self._watch = FallbackWatch(room, self._settings.limits, self._aliases.fallback_after_s)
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
        return await self._run(self._aliased(chat_request(messages, options, stream=False)))

    def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncStream:
        """Stream an answer: `async with client.stream(...) as stream`."""
        request = chat_request(messages, options, stream=True)
        return self._stream(request)

    async def complete(
        self, prompt: Prompt, **options: Unpack[CompletionOptions]
    ) -> CompletionResult:
        """Return the text that follows a raw prompt, or that fills the gap before a `suffix`."""
        request = completion_request(prompt, options, stream=False)
        return await self._run(self._aliased(request))

    def stream_completion(
        self, prompt: Prompt, **options: Unpack[CompletionOptions]
    ) -> AsyncStream[CompletionResult]:
        """Stream a completion: `async with client.stream_completion(...) as stream`."""
        request = completion_request(prompt, options, stream=True)
        return self._stream(request)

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
        chat = self._aliased(chat_request(messages, options, stream=False))
        return await self._run(CountRequest(count=chat))

    async def rerank(
        self, query: str, documents: Sequence[str], *, model: str | None = None
    ) -> RerankResult:
        """Score how well each document answers the query, on a card that holds a reranker."""
        fields = {"model": model and self._aliases.exact(model), "query": query}
        return await self._room().run(RerankRequest.from_payload(fields | {"rerank": documents}))

    async def transcribe(
        self, audio: Recording, **options: Unpack[TranscriptionOptions]
    ) -> TranscriptionResult:
        """Return the text of a recording, which is a path, an open binary file or its bytes."""
        self._room()  # a closed client should fail before the recording is converted
        request = await transcription_request(audio, options, self._settings.limits)
        model = request.model and self._aliases.exact(request.model)
        return await self._run(request.model_copy(update={"model": model}))

    async def tokenize(self, text: str, *, model: str | None = None) -> list[int]:
        """Return the model's token ids for a text, without waiting for a free slot."""
        fields = {"model": self._aliases.exact(model), "tokenize": text}
        return (await self._room().run(TokenizeRequest.from_payload(fields))).tokens

    async def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        """Return the text of the model's token ids."""
        fields = {"model": self._aliases.exact(model), "tokenize": list(tokens)}
        return (await self._room().run(TokenizeRequest.from_payload(fields))).text

    def _room(self) -> RoomBackend:
        if self._open is None:
            raise RuntimeError("This client is not open: use `async with AsyncClient() as client`.")
        return self._open[0]

    def _run(
        self, work: Work[AnyResult], on_delta: OnDelta | None = None
    ) -> Coroutine[Any, Any, AnyResult]:
        room, table = self._room(), self._aliases.fallbacks
        if not table:
            return room.run(work, on_delta)
        return run_with_fallbacks(room, table, self._watch, work, on_delta)

    def _stream(self, request: Generation[AnyCompletion]) -> AsyncStream[AnyCompletion]:
        self._room()  # a closed client should fail here, and not in the stream
        return AsyncStream(partial(self._run, self._aliased(request)))

    def _aliased(self, request: _Generation) -> _Generation:
        return request.model_copy(update={"model": self._aliases.exact(request.model)})
