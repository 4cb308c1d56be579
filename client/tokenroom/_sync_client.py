"""The blocking client: the asyncio one, run on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, Unpack

from tokenroom._async_client import AsyncClient
from tokenroom._async_stream import AsyncStream, StreamResult
from tokenroom._options import (
    ChatOptions,
    CompletionOptions,
    Messages,
    Prompt,
    Recording,
    TranscriptionOptions,
)
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.chat import ChatResult
from tokenroom_protocol.work.count import CountResult
from tokenroom_protocol.work.embed import EmbedResult
from tokenroom_protocol.work.generation import CompletionResult
from tokenroom_protocol.work.rerank import RerankResult
from tokenroom_protocol.work.transcription import TranscriptionResult

T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="tokenroom", daemon=True
        )
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return self._loop.is_closed()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        if self.stopped:
            work.close()
            raise RuntimeError("This client is closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            if not self.stopped:
                future.cancel()  # after Ctrl-C, this stops the engine too

    def stop(self) -> None:
        self.call(self._let_callers_return())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @staticmethod
    async def _let_callers_return() -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=1)


class Stream(Generic[StreamResult]):
    """The deltas of one answer. Leaving the `with` block early cancels the request."""

    def __init__(self, thread: _LoopThread, stream: AsyncStream[StreamResult]) -> None:
        self._thread = thread
        self._stream = stream
        self._entered = False

    def __enter__(self) -> Self:
        self._thread.call(self._stream.__aenter__())
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        if not self._thread.stopped:
            self._thread.call(self._stream.__aexit__())

    def __iter__(self) -> Iterator[Delta]:
        if not self._entered:
            raise RuntimeError("Open the stream first: `with client.stream(...) as stream`.")
        while (delta := self._thread.call(self._next())) is not None:
            yield delta

    def result(self) -> StreamResult:
        """Return the whole answer, with its tool calls and usage, once it is complete."""
        return self._thread.call(self._stream.result())

    async def _next(self) -> Delta | None:
        return await anext(self._stream, None)


class Client:
    """One connection to a room, shared by any number of threads. It connects at once.

    An argument left out comes from the settings, so beside `tokenroom up` none is needed.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
    ) -> None:
        self._client = AsyncClient(url, token, ca_file=ca_file, limits=limits)
        self._thread = _LoopThread()
        try:
            self._thread.call(self._client.__aenter__())
        except BaseException:
            self._thread.stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the requests that are still running, and disconnect."""
        if not self._thread.stopped:
            self._thread.call(self._client.close())
            self._thread.stop()

    def models(self) -> list[ModelInfo]:
        """Return the loaded models, each with its context size and its cards."""
        return self._thread.call(self._client.models())

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> ChatResult:
        """Return the whole answer to a prompt, or to messages in OpenAI's format."""
        return self._thread.call(self._client.chat(messages, **options))

    def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """Stream an answer: `with client.stream(...) as stream`."""
        return Stream(self._thread, self._client.stream(messages, **options))

    def complete(self, prompt: Prompt, **options: Unpack[CompletionOptions]) -> CompletionResult:
        """Return the text that follows a raw prompt, or that fills the gap before a `suffix`."""
        return self._thread.call(self._client.complete(prompt, **options))

    def stream_completion(
        self, prompt: Prompt, **options: Unpack[CompletionOptions]
    ) -> Stream[CompletionResult]:
        """Stream a completion: `with client.stream_completion(...) as stream`."""
        return Stream(self._thread, self._client.stream_completion(prompt, **options))

    def embed(
        self, texts: str | Sequence[str], *, model: str | None = None, dimensions: int | None = None
    ) -> EmbedResult:
        """Return one vector for each text, from a card that holds an embedding model."""
        return self._thread.call(self._client.embed(texts, model=model, dimensions=dimensions))

    def count_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> CountResult:
        """Count the tokens that `chat` would send, without waiting for a free slot."""
        return self._thread.call(self._client.count_tokens(messages, **options))

    def rerank(
        self, query: str, documents: Sequence[str], *, model: str | None = None
    ) -> RerankResult:
        """Score how well each document answers the query, on a card that holds a reranker."""
        return self._thread.call(self._client.rerank(query, documents, model=model))

    def transcribe(
        self, audio: Recording, **options: Unpack[TranscriptionOptions]
    ) -> TranscriptionResult:
        """Return the text of a recording, which is a path, an open binary file or its bytes."""
        return self._thread.call(self._client.transcribe(audio, **options))

    def tokenize(self, text: str, *, model: str | None = None) -> list[int]:
        """Return the model's token ids for a text, without waiting for a free slot."""
        return self._thread.call(self._client.tokenize(text, model=model))

    def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        """Return the text of the model's token ids."""
        return self._thread.call(self._client.detokenize(tokens, model=model))
