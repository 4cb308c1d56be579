"""Decides which of a room's bridges is active. Each takeover starts a higher term, which wins."""

from dataclasses import dataclass

from tokenroom_protocol.jobs import BridgeStatus
from tokenroom_protocol.limits import Limits

_MOST_PEERS = 64


@dataclass
class _Peer:
    active: bool
    heard_at: float
    has_all_requests: bool = False


class Election:
    """Follows the other bridges' heartbeats, and says when this one is active."""

    def __init__(self, address: str, limits: Limits) -> None:
        self.active = False
        self.term = 0
        """Our own while we are active, and otherwise the highest that we have heard of."""
        self.peers: dict[str, _Peer] = {}
        """The other bridges, by address."""
        self._address = address
        self._limits = limits
        self._not_before = limits.heartbeat_s  # time for boxes and other bridges to speak

    @property
    def has_ready_standby(self) -> bool:
        return any(peer.has_all_requests for peer in self.peers.values())

    def hear(self, sender: str, status: BridgeStatus, listened: float) -> None:
        if sender not in self.peers and len(self.peers) >= _MOST_PEERS:
            return
        peer = self.peers.setdefault(sender, _Peer(status.active, listened))
        peer.active, peer.heard_at = status.active, listened
        if status.active and status.term == self.term and sender < self._address:
            self._step_down(listened)
        self.hear_of_term(status.term, listened)
        if self.active and not status.active and status.holds is not None:
            peer.has_all_requests = not status.lacks

    def hear_of_term(self, term: int, listened: float) -> None:
        if term > self.term:
            self._step_down(listened)
            self.term = term

    def peer_left(self, address: str) -> None:
        self.peers.pop(address, None)

    def link_up(self, listened: float) -> None:
        for peer in self.peers.values():
            peer.heard_at = listened

    def step_down_after_freeze(self, listened: float) -> None:
        """Step down after this process stood still, since a standby will have taken over."""
        self._step_down(listened)
        self.link_up(listened)

    def take_over_if_due(self, listened: float) -> bool:
        for address, peer in list(self.peers.items()):
            if listened - peer.heard_at >= self._limits.bridge_silence_s:
                del self.peers[address]
        if self.active or listened < self._not_before:
            return False
        if any(peer.active or address < self._address for address, peer in self.peers.items()):
            return False
        self.active, self.term = True, self.term + 1
        return True

    def _step_down(self, listened: float) -> None:
        if self.active:
            self.active, self._not_before = False, listened + self._limits.heartbeat_s
