"""The reports in which boxes describe their cards, and the model list made from them."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.library import LibraryReport
from tokenroom_protocol.wire import NAME_CHARS, CamelWire, Flag, Name, Natural
from tokenroom_protocol.work.kinds import kinds_for

# The version of what our roles say to each other, and the oldest one that this release speaks.
VERSION = 3
OLDEST_VERSION = 1

PROBE_ID = "probe"
"""The request id with which a bridge asks a box only for a sign of life."""


class CardState(StrEnum):
    LOADING = "loading"
    READY = "ready"
    RESTARTING = "restarting"
    COOLING = "cooling"
    DRAINING = "draining"
    UNLOADING = "unloading"
    FAILED = "failed"


class Rest(StrEnum):
    """Why a card or a box does not serve, though nothing is wrong with it."""

    PAUSED = "paused"
    YIELDED = "yielded"
    ASLEEP = "asleep"
    WAKING = "waking"


GIVEN_BACK = (Rest.PAUSED, Rest.YIELDED)
SLEEPING = (Rest.ASLEEP, Rest.WAKING)

# Plain strings on the wire: a later release may add states.
LOADED_STATES = (CardState.READY, CardState.RESTARTING, CardState.COOLING)


class CardReport(CamelWire):
    """One model on one card, as its box reports it."""

    model: Name
    gpu: str = Field(default="0", max_length=NAME_CHARS, coerce_numbers_to_str=True)
    gpu_name: str = Field(default="", max_length=NAME_CHARS)
    ctx: Natural = 0
    state: Name = CardState.READY
    rest: Name | None = None
    """A `Rest`. Its box then reports the state `draining`, which older peers take for away."""
    slots: Natural = 0
    """How many requests it serves at once; 0 if unknown."""
    pool: Natural | None = None
    """The tokens that its running requests must fit together, if they share one context."""
    direct: Natural | None = None
    """How many of its requests did not come from a bridge."""
    direct_tokens: Natural | None = None
    """How much of the pool those requests take."""
    capabilities: list[Name] | None = None
    """What its model is made for, such as `tools`, `vision` or `embedding`; None if unknown."""
    features: list[Name] | None = None
    """The kinds of work and the options that it serves. None from a box of version 2 or older."""
    continues: list[Name] = []
    """The kinds of half-written answer that it can continue."""
    crashed: bool | None = None
    """True while it restarts because its engine ended by itself, rather than being killed."""
    degraded: bool | None = None
    """True while it generates very slowly. It still serves, so its state stays `ready`."""
    identity: ModelIdentity | None = None
    """Which model it holds, as far as its box can tell."""
    since: Natural | None = None
    """When it began to serve an exclusive model, in milliseconds since 1970."""
    size: Natural | None = None
    """The bytes of its model's files."""
    modified: Natural | None = None
    """When those files were written, or else when it began to serve, in seconds since 1970."""
    unpinned_mib: Natural | None = None
    """Set if it has no pin, so that it may give way: how much of its place's capacity it takes."""
    hosted: Name | None = None
    """The vendor, such as `openai`, if requests to this card leave the house."""

    @property
    def shown_state(self) -> str:
        return self.rest or self.state

    @property
    def may_be_exclusive(self) -> bool:
        """Whether it makes vectors or scores, or might."""
        if self.identity is not None:
            return self.identity.is_exclusive
        return self.capabilities is None or bool({"embedding", "rerank"} & {*self.capabilities})


class LineReport(CamelWire):
    """Roughly how fast a box's line to the relay is. None means not measured yet."""

    round_trip_ms: Natural | None = None
    """Without any time spent in queues."""
    receive_bytes_per_s: Natural | None = None
    """From the relay to the box."""
    whole_frames: Flag | None = None
    """Set if the relay lacks the compact encoding."""


class EnergyReport(CamelWire):
    """An estimate of what a box's GPUs have used since its agent started."""

    meter: Annotated[Name, Field(max_length=32)]
    """Random, and new at each start. So a reader can tell what it has already counted."""
    joules: Natural


class AgentInfo(CamelWire):
    """What a box adds to its report if it runs tokenroom, and not only the base protocol."""

    version: int = VERSION
    oldest_version: int = OLDEST_VERSION
    connection: int = 0
    """Counts the agent's connections. When it changes, frames may have been lost."""
    term: Natural = 0
    """The highest term of a bridge that it has obeyed."""
    line: LineReport | None = None


class BoxReport(CamelWire):
    """A box and its cards. Each heartbeat carries one."""

    instance_id: Annotated[str, Field(min_length=1, max_length=2 * NAME_CHARS)]
    node: Name
    models: Annotated[list[CardReport], Field(max_length=1024, fail_fast=True)] = []
    agent: AgentInfo | None = None
    library: LibraryReport | None = None
    rest: Name | None = None
    """`paused` or `asleep`."""
    sleep_id: Name | None = None
    """Set while its neighbours are to remember that it may sleep."""
    energy: EnergyReport | None = None
    """Set if a GPU reports its power. It changes about once a minute."""


def instance_id(node: str) -> str:
    return f"llm@{node}"


def version_mismatch(agent: AgentInfo) -> str | None:
    """Return why this release cannot work with that box, or None if it can."""
    if agent.oldest_version <= VERSION and agent.version >= OLDEST_VERSION:
        return None
    older = "bridge" if agent.version > VERSION else "box"
    return (
        f"The box speaks versions {agent.oldest_version} to {agent.version} and the bridge "
        f"{OLDEST_VERSION} to {VERSION}. Upgrade tokenroom on the {older}."
    )


class CardInfo(CamelWire):
    """A card that holds a model."""

    node: str = ""
    instance_id: str = ""
    gpu: str = ""
    gpu_name: str = ""
    state: str = CardState.READY
    degraded: bool | None = None
    reason: str | None = None
    """For a model of the library: why it is on this card."""
    hosted: str | None = None


class ModelState(StrEnum):
    LOADED = "loaded"
    LOADING = "loading"
    FETCHING = "fetching"
    UNLOADED = "unloaded"
    UNAVAILABLE = "unavailable"


class ModelInfo(CamelWire):
    """A model that is loaded, or that the library would load."""

    model: str
    ctx: int = 0
    """The smallest context among its cards, in tokens; 0 if unknown."""
    available: int = 0
    """How many cards serve it now."""
    cards: list[CardInfo] = []
    capabilities: list[str] | None = None
    """What at least one of its cards can do; None if none of them says."""
    features: list[str] | None = None
    """The kinds of work and the options that at least one of its cards serves."""
    size: int | None = None
    """The bytes of its files, the largest among its cards."""
    modified: int | None = None
    """When its newest files were written, in seconds since 1970."""
    state: str | None = None
    """A `ModelState`, for a model of the library. Any other model is loaded."""
    reason: str | None = None
    """Why it is not loaded, or lacks some of its copies."""
    unload_in_s: float | None = None
    """When it will be unloaded if no request comes."""
    asleep: bool | None = None
    """True if only sleeping boxes could serve it. A request for it wakes one."""
    rest: str | None = None
    """`paused` or `yielded` if only such cards hold it, or `asleep` if its box did not wake.
    Its `state` is then `unavailable`."""

    @property
    def shown_state(self) -> str:
        """A `ModelState`, or the `Rest` of its cards."""
        if self.asleep:
            is_waking = any(card.state == Rest.WAKING for card in self.cards)
            return Rest.WAKING if is_waking else Rest.ASLEEP
        return self.rest or self.state or ModelState.LOADED

    @property
    def is_in_library(self) -> bool:
        return self.state is not None and self.rest is None

    @property
    def is_running(self) -> bool:
        """Whether it is loaded on a box that is awake."""
        return self.is_loaded and not self.asleep

    @property
    def vendors(self) -> list[str]:
        """Those to whom a request for it may go, outside the house."""
        return sorted({card.hosted for card in self.cards if card.hosted})

    @property
    def is_loaded(self) -> bool:
        return self.state in (None, ModelState.LOADED)

    @property
    def can_answer(self) -> bool:
        """Whether a card serves it now, or a request would have it loaded or a box woken."""
        is_at_hand = bool(self.available or self.asleep)
        return is_at_hand or self.state not in (None, ModelState.UNAVAILABLE)

    def can(self, name: str) -> bool:
        """Return whether it has a feature or a capability, such as `rerank` or `vision`."""
        basic = [kind.name for kind in kinds_for(self.capabilities) if kind.is_basic]
        return name in (*basic, *(self.features or ()), *(self.capabilities or ()))


def list_models(boxes: Iterable[BoxReport]) -> list[ModelInfo]:
    """Return each loaded, paused or yielded model once. One that is still loading is left out."""
    holders: dict[str, list[tuple[BoxReport, CardReport]]] = {}
    for box in boxes:
        for card in box.models:
            holders.setdefault(card.model, []).append((box, card))
    described = (_describe(model, pairs) for model, pairs in sorted(holders.items()))
    return [info for info in described if info]


def _describe(model: str, pairs: list[tuple[BoxReport, CardReport]]) -> ModelInfo | None:
    loaded = [card for _, card in pairs if card.state in LOADED_STATES]
    if not (known := loaded or [card for _, card in pairs if card.rest in GIVEN_BACK]):
        return None
    rest = None if loaded else known[0].rest
    return ModelInfo(
        model=model,
        ctx=min((card.ctx for card in known if card.ctx), default=0),
        available=sum(card.state == CardState.READY for card in known),
        capabilities=_union(card.capabilities for card in known),
        features=_union(card.features for card in known),
        size=max(card.size or 0 for card in known) or None,
        modified=max(card.modified or 0 for card in known) or None,
        cards=[
            CardInfo(
                node=box.node,
                instance_id=box.instance_id,
                gpu=card.gpu,
                gpu_name=card.gpu_name,
                state=card.shown_state,
                degraded=card.degraded,
                hosted=card.hosted,
            )
            for box, card in pairs
        ],
        rest=rest,
        state=rest and ModelState.UNAVAILABLE,  # so that older peers do not take it for loaded
        reason=rest and f"Its card is {rest}.",
    )


def _union(lists: Iterable[list[str] | None]) -> list[str] | None:
    known = [names for names in lists if names is not None]
    return sorted(set().union(*known)) if known else None
