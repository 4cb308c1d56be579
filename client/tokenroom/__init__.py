"""Ask the language models of a tokenroom cluster. What this module exports is the public API."""

import logging

from tokenroom._async_client import AsyncClient
from tokenroom._async_stream import AsyncStream
from tokenroom._options import ChatOptions, CompletionOptions, TranscriptionOptions
from tokenroom._sync_client import Client, Stream
from tokenroom_protocol.cards import CardInfo, ModelInfo
from tokenroom_protocol.errors import (
    BadRequestError,
    BoxOfflineError,
    ContextExceededError,
    ForbiddenError,
    ModelError,
    ModelNotLoadedError,
    ModelUnavailableError,
    NoModelLoadedError,
    OverloadedError,
    RequestCancelledError,
    RequestTimeoutError,
    SetupError,
    TokenroomError,
    UnreachableError,
)
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta, Logprob, TokenLogprob, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall
from tokenroom_protocol.work.count import CountResult
from tokenroom_protocol.work.embed import EmbedResult
from tokenroom_protocol.work.generation import CompletionResult
from tokenroom_protocol.work.rerank import RerankResult
from tokenroom_protocol.work.transcription import Segment, TranscriptionResult, Word

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "BadRequestError",
    "BoxOfflineError",
    "CardInfo",
    "ChatOptions",
    "ChatResult",
    "Client",
    "CompletionOptions",
    "CompletionResult",
    "ContextExceededError",
    "CountResult",
    "Delta",
    "EmbedResult",
    "ForbiddenError",
    "Limits",
    "Logprob",
    "ModelError",
    "ModelInfo",
    "ModelNotLoadedError",
    "ModelUnavailableError",
    "NoModelLoadedError",
    "OverloadedError",
    "RequestCancelledError",
    "RequestTimeoutError",
    "RerankResult",
    "Segment",
    "SetupError",
    "Stream",
    "TokenLogprob",
    "TokenroomError",
    "ToolCall",
    "TranscriptionOptions",
    "TranscriptionResult",
    "UnreachableError",
    "Usage",
    "Word",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
