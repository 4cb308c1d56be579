"""What every engine adapter offers."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.errors import (
    ModelError,
    ModelNotLoadedError,
)
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.jobs import Continues
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest

EMBEDS = ("embedding",)
# The most that an embedding model gets unasked: its batch must hold a whole text, and costs memory.
EMBEDDING_CTX = 8192


@dataclass(frozen=True)
class EngineModel:
    """A model that an engine has in memory."""

    name: str
    ctx: int = 0
    """Tokens per request; 0 if unknown."""
    slots: int = 0
    capabilities: tuple[str, ...] | None = None
    loaded_by_other: bool = False
    """Another program loaded it, and any request might reload it. So it gets none of our own."""
    continues: frozenset[Continues] = frozenset()
    efforts: tuple[str, ...] = ()
    """The levels of thinking that it takes; empty if unknown."""
    thinks_unasked: bool = False
    opens_thinking: frozenset[bool | None] = frozenset()
    """With thinking on, off or not mentioned: when its content starts inside a thinking tag."""
    identity: ModelIdentity | None = None
    """What the engine reveals about which model this is."""

    def lacks(self, capability: str) -> bool:
        return self.capabilities is not None and capability not in self.capabilities

    @property
    def embeds(self) -> bool:
        return self.capabilities == EMBEDS


@dataclass(frozen=True)
class Vectors:
    rows: list[list[float]]
    tokens: int
    """0 if the engine does not say."""

    @classmethod
    def checked(cls, rows: list[Any], texts: int, tokens: int) -> "Vectors":
        if len(rows) != texts or not all(row and isinstance(row, list) for row in rows):
            raise ModelError("The engine did not send one vector for each text.")
        return cls(rows, tokens)


class Engine(Protocol):
    async def models(self) -> list[EngineModel]:
        """What it can serve now. Asking never loads a model."""

    async def chat(self, model: EngineModel, request: ChatRequest, draft: PartialAnswer) -> None:
        """Writes the answer into `draft`, or raises a TokenroomError."""

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        """An engine that cannot `truncate` raises ContextExceededError all the same."""

    async def count_tokens(self, model: EngineModel, request: ChatRequest) -> int | None:
        """The size of the prompt, if it can tell without a slot and without loading anything."""

    async def is_set_to_embed(self, model: EngineModel) -> bool:
        """Whether it was started for embeddings, though it lists the model as one for chat."""

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        """The prompt that its template makes, or nothing if it does not show that."""

    async def continues(self, model: EngineModel) -> set[Continues]:
        """What it is known or probed to go on with, given a last turn by the assistant."""

    async def ping(self) -> None:
        """Asks something that it answers at once however busy it is, if there is such a thing."""


GREETING = ChatRequest(messages=[ChatMessage(role="user", content="Hi")], max_tokens=1)


async def leaves_open(engine: Engine, model: EngineModel, field_name: str) -> bool:
    """Whether the template lets the model go on with that field of the assistant's last turn."""
    word = "Gladly"
    turn = ChatMessage.model_validate({"role": "assistant", field_name: word})
    request = GREETING.model_copy(update={"messages": [*GREETING.messages, turn]})
    return (await engine.render(model, request)).endswith(word)


def not_resident(model: EngineModel) -> ModelNotLoadedError:
    """Asking the engine all the same would make it load the model."""
    return ModelNotLoadedError(f"The engine no longer has {model.name!r} in memory.")


@dataclass(frozen=True)
class LoadedModel:
    name: str
    ctx: int = 0
    size: int = 0
    on_gpu: float | None = None
    """The share of it that is on a GPU, if the engine says."""
    expires: bool = False
    pinned_by_other: bool = False
    """Whether the server's own operator pinned it, or it is plainly another program's."""


@dataclass(frozen=True)
class EngineSnapshot:
    loaded: list[LoadedModel]
    sizes: dict[str, int]
    """Every model that it could load, with its bytes; 0 if unknown."""
    capacity: int | None
    """How many it holds at once; None if any number, or unknown."""
    evicts_unasked: bool = False
    """Whether a load that finds no room pushes another model out, rather than fail."""
    kv_bytes: dict[str, int] = field(default_factory=dict)
    """Per token of context, for the wanted models, where the engine says."""


@runtime_checkable
class SharedEngine(Engine, Protocol):
    """An engine on which the operator can pin models, beside other programs' models."""

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot: ...

    async def is_busy(self, name: str) -> bool:
        """Whether another program has a request running on this model."""

    async def load(self, name: str, ctx: int | None) -> None: ...

    async def unload(self, name: str) -> None: ...
