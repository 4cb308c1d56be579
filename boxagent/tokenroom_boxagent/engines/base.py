"""The interface that every engine adapter implements, and the data that it returns."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.errors import ModelError
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.work.base import Continues
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.tokenize import TokenizeRequest, TokenizeResult
from tokenroom_protocol.work.transcription import Segment, TranscriptionRequest, Word

EMBEDS = ("embedding",)  # the capabilities of an embedding model
RERANKS = ("rerank",)
TRANSCRIBES = ("transcription",)
# The kinds of work that a chat model does only on some engines.
OPTIONAL_KINDS = frozenset({"completion", "tokenize"})
# The largest default for an embedding model: its batch must hold a whole text, and costs memory.
EMBEDDING_CTX = 8192
GREETING = ChatRequest(messages=[ChatMessage(role="user", content="Hi")], max_tokens=1)


@dataclass(frozen=True)
class EngineModel:
    """A model that an engine can serve now, and what it can do. A 0 or None means unknown."""

    name: str
    ctx: int = 0
    slots: int = 0
    capabilities: tuple[str, ...] | None = None
    features: frozenset[str] = frozenset()
    """The kinds of work and the options that it serves. The warm-up fills them in."""
    identity: ModelIdentity | None = None
    size: int = 0
    modified: int = 0
    """When its files were written, in seconds since 1970."""
    scores_are_logits: bool = False
    """Whether a reranker's scores are unbounded, and not from 0 to 1."""
    loaded_by_other: bool = False
    """Another program loaded it, and any request might reload it. So it gets no warm-up."""
    continues: frozenset[Continues] = frozenset()
    efforts: tuple[str, ...] = ()
    """The values of `reasoning_effort` that it takes; empty if unknown."""
    thinks_by_default: bool = False
    opens_thinking: frozenset[bool | None] = frozenset()
    """The settings of thinking (on, off, unset) whose answers start inside a thinking tag."""

    def lacks(self, capability: str) -> bool:
        return self.capabilities is not None and capability not in self.capabilities

    @property
    def embeds(self) -> bool:
        return self.capabilities == EMBEDS


@dataclass(frozen=True)
class Vectors:
    """The embeddings of some texts, and the tokens that the engine counted in them, or 0."""

    rows: list[list[float]]
    tokens: int

    @classmethod
    def checked(cls, rows: list[Any], texts: int, tokens: int) -> "Vectors":
        if len(rows) != texts or not all(row and isinstance(row, list) for row in rows):
            raise ModelError("The engine did not send one vector for each text.")
        return cls(rows, tokens)


@dataclass(frozen=True)
class Scores:
    """A reranker's score for each document, and the tokens that the engine counted, or 0."""

    values: list[float]
    tokens: int


@dataclass(frozen=True)
class Speech:
    """What an engine has heard in some sound. None means that it does not say."""

    text: str
    language: str | None = None
    segments: list[Segment] | None = None
    words: list[Word] | None = None


class Engine(Protocol):
    """An adapter for one running engine. Subclass it to get the defaults."""

    @property
    def hosted(self) -> str | None:
        """The vendor, if requests to this engine leave the house."""
        return None

    async def models(self) -> list[EngineModel]:
        """Return the models that it can serve now, without loading any."""

    async def chat(self, model: EngineModel, request: ChatRequest, answer: PartialAnswer) -> None:
        """Write the engine's output into `answer`, or raise a TokenroomError."""

    async def complete(
        self, model: EngineModel, request: CompletionRequest, output: PartialText
    ) -> None:
        """Write the text that follows a raw prompt into `output`, or raise a TokenroomError."""

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        """Embed the texts. An engine that cannot `truncate` raises ContextExceededError."""

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        """Return the prompt that the chat template makes, or "" if the engine does not show it."""

    async def continues(self, model: EngineModel) -> set[Continues]:
        """Return the parts of an assistant's unfinished last turn that the model can continue."""

    async def ping(self) -> None:
        """Send a request that the engine answers at once however busy it is, if it has one."""

    async def features(self, model: EngineModel) -> set[str]:
        """Return those of OPTIONAL_KINDS that it serves, and the options that it honours."""
        return set()

    async def rerank(self, model: EngineModel, query: str, documents: list[str]) -> Scores:
        """Score the documents. One that is too long raises ContextExceededError."""
        raise unsupported(model.name, ["rerank"])

    async def transcribe(
        self, model: EngineModel, request: TranscriptionRequest, sound: bytes
    ) -> Speech:
        """Transcribe up to 30 s of 16-bit mono samples at 16 kHz, with the request's options."""
        raise unsupported(model.name, ["transcription"])

    async def try_transcribing(self, model: EngineModel) -> set[str]:
        """Transcribe a moment of silence, and return the features that the model shows."""
        raise unsupported(model.name, ["transcription"])

    async def tokenize(self, model: EngineModel, request: TokenizeRequest) -> TokenizeResult:
        raise unsupported(model.name, ["tokenize"])

    async def count_tokens(self, model: EngineModel, request: ChatRequest) -> int | None:
        """Return the size of the prompt, if that takes no slot and loads nothing."""
        return None

    async def started_as(self, model: EngineModel) -> tuple[str, ...] | None:
        """Return EMBEDS or RERANKS if it was started for that, though it lists a chat model."""
        return None

    async def leaves_open(self, model: EngineModel, message_field: str) -> bool:
        """Return whether the template leaves this field of the assistant's last turn unclosed."""
        word = "Gladly"
        turn = ChatMessage.model_validate({"role": "assistant", message_field: word})
        request = GREETING.model_copy(update={"messages": [*GREETING.messages, turn]})
        return (await self.render(model, request)).endswith(word)


@dataclass(frozen=True)
class Location:
    """Where a model is loaded: a shared engine's address, and that engine's name for the model."""

    address: str
    model: str


@dataclass(frozen=True)
class LoadedModel:
    """A model that takes up memory in a shared engine."""

    name: str
    ctx: int = 0
    size: int = 0
    on_gpu: float | None = None
    """The share of it that is on a GPU, if the engine says."""
    expires: bool = False
    pinned_by_other: bool = False
    """The server's own operator pinned it, or it plainly belongs to another program."""


@dataclass(frozen=True)
class EngineSnapshot:
    """What a shared engine has in memory at one moment, and what it could load."""

    loaded: list[LoadedModel]
    sizes: dict[str, int]
    """Every model that it could load, with its bytes; 0 if unknown."""
    capacity: int | None
    """How many models it holds at once; None if any number, or unknown."""
    evicts_when_full: bool = False
    kv_bytes: dict[str, int] = field(default_factory=dict)
    """The KV cache per token of context, for the wanted models, where the engine says."""


@runtime_checkable
class SharedEngine(Engine, Protocol):
    """An engine on which the operator can pin models, beside other programs' models."""

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot: ...

    async def load(self, name: str, ctx: int | None) -> None: ...

    async def unload(self, name: str) -> None: ...

    async def is_busy(self, name: str) -> bool:
        """Return whether the engine reports a running request on this model. Most never do."""
        return False
