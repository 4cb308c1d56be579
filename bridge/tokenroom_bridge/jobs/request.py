"""What a client asked for, in the form in which the bridge keeps it."""

import hashlib
from typing import Any, NamedTuple

from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawWork
from tokenroom_protocol.work.base import Demand, Work
from tokenroom_protocol.work.embed import EmbedRequest
from tokenroom_protocol.work.kinds import WorkKind, features_of, kind_of

_BLOCK_CHARS = 2048

Prefixes = list[tuple[int, int]]
"""For some points in a prompt: a hash of all before it, and its length. The last is the end."""


class RequestKey(NamedTuple):
    """Names a request. Programs may reuse an id, so several requests can have one key."""

    client: str | None
    """The sender's address. Programs of the base protocol have none."""
    request_id: str

    def digest(self) -> str:
        """Return the short name by which bridges tell each other about the request."""
        text = f"{self.client or ''}\0{self.request_id}"
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


class Requester(NamedTuple):
    """Who takes turns in a queue. A gateway is one client, but asks for many callers."""

    client: str | None
    caller: str | None
    member: str | None = None

    @property
    def party(self) -> "Requester":
        """Who answers for it: its member, or else its client."""
        return Requester(None, None, self.member) if self.member else Requester(self.client, "")

    @property
    def share(self) -> "Requester":
        """Whose slots it uses. All of a member's clients and callers have one share."""
        return self.party if self.member else self


class Request(NamedTuple):
    key: RequestKey
    digest: str
    requester: Requester
    work: RawWork
    """Validated, but kept in its wire form, which takes much less memory."""
    size: int
    kind: WorkKind
    features: frozenset[str]
    demand: Demand
    streams: bool
    prefixes: Prefixes
    wants_whole_vectors: bool
    """Whether its result will show how many dimensions an embedding model has."""
    received_at: float
    keep_alive_s: float | None

    @classmethod
    def of(
        cls, key: RequestKey, work: Work[Any], now: float, limits: Limits, member: str | None = None
    ) -> "Request":
        raw = RawWork.of(work)
        return cls(
            key,
            key.digest(),
            Requester(key.client, work.requester, member),
            raw,
            size=raw.size(limits),
            kind=kind_of(work),
            features=features_of(work),
            demand=work.demand(),
            streams=work.streams,
            prefixes=_hash_prefixes(work),
            wants_whole_vectors=isinstance(work, EmbedRequest) and work.dimensions is None,
            received_at=now,
            keep_alive_s=work.keep_alive_s,
        )


def _hash_prefixes(work: Work[Any]) -> Prefixes:
    prefixes: Prefixes = []
    digest = length = 0
    for text, marker, is_preamble in work.prompt_parts():
        for start in range(0, len(text) or 1, _BLOCK_CHARS):
            block = text[start : start + _BLOCK_CHARS]
            digest, length = hash((digest, marker, block)), length + len(block) + 1
            # A short system prompt that everyone shares says nothing about a conversation.
            if not is_preamble or length >= _BLOCK_CHARS // 2:
                prefixes.append((digest, length))
    return prefixes
