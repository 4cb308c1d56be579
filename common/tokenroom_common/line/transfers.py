"""Sends the large frames of one connection, piece by piece, as fast as its window allows."""

from collections import deque
from collections.abc import Callable

from tokenroom_common.line import wire
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.lanes import Lane, Queued
from tokenroom_common.line.packer import Packer
from tokenroom_common.line.requesters import origin_of
from tokenroom_common.line.turns import Transfer, Turns
from tokenroom_common.line.window import SendWindow
from tokenroom_common.line.wire import EncodingError
from tokenroom_protocol.limits import MIB

_SLOW_BYTES_PER_S = 4 * MIB
_SLOW_LINE_LEVEL, _FAST_LINE_LEVEL = 7, 1


class Transfers:
    """Calls `on_done` for each frame once nothing that is sent later can overtake it."""

    def __init__(
        self, cache: BlockCache, address: str | None, on_done: Callable[[Transfer], None]
    ) -> None:
        self.window = SendWindow()
        self._cache = cache
        self._address = address
        self._on_done = on_done
        self._turns = Turns()
        self._by_lane: dict[Lane, Transfer] = {}
        self._unconfirmed: dict[int, Transfer] = {}
        """By number: those that are sent, but whose references the receiver may not know."""
        self._in_flight: deque[int | None] = deque()
        """For each unacknowledged piece: the number of the unconfirmed transfer that it ended."""
        self._next_number = self._acknowledged = 0

    def add(self, queued: Queued) -> None:
        frame, data, lane = queued
        client, caller, scope = origin_of(frame, lane.sender, len(data))
        # Only a gateway itself lets its callers take turns: any peer can make up callers.
        owner = caller if client == self._address else client
        self._by_lane[lane] = transfer = Transfer(frame, data, lane, owner, scope)
        self._turns.add(transfer)

    def sending_in(self, lane: Lane) -> Transfer | None:
        """Return the lane's transfer, if some of it is still to be sent."""
        transfer = self._by_lane.get(lane)
        return None if transfer and transfer.packer and transfer.packer.is_sent else transfer

    def abandon(self, transfer: Transfer) -> None:
        self._turns.pause(transfer)
        self._finish(transfer)

    def next_piece(self, now: float) -> bytes | None:
        if not self._turns or not self.window.is_open(now):
            return None
        if (transfer := self._turns.next()) is None:
            return None
        transfer.packer = packer = transfer.packer or self._packer(transfer)
        piece = packer.next_piece(self.window.piece_bytes, now)
        self.window.note_sent(len(piece), now)
        must_wait = packer.is_sent and packer.may_be_missed
        self._in_flight.append(packer.number if must_wait else None)
        if packer.is_sent:
            self._turns.pause(transfer)
            if must_wait:
                self._unconfirmed[packer.number] = transfer
            else:
                self._finish(transfer)
        return piece

    def take_acknowledgement(self, pieces: int, now: float) -> None:
        """Note how many pieces have arrived in all."""
        count, self._acknowledged = (pieces - self._acknowledged) % wire.NUMBERS, pieces
        if count > len(self._in_flight):
            raise EncodingError("acknowledged a piece that was never sent")
        for _ in range(count):
            self.window.note_acknowledged(now)
            number = self._in_flight.popleft()
            if number is not None and number in self._unconfirmed:
                self._finish(self._unconfirmed.pop(number))

    def take_missing(self, number: int, digests: list[bytes]) -> None:
        """Send the blocks that the receiver lacks. It asks before it acknowledges."""
        if (transfer := self._unconfirmed.pop(number, None)) is None or transfer.packer is None:
            raise EncodingError("asked for blocks of a frame that is not under way")
        transfer.packer.resend(digests)
        self._turns.add(transfer)

    def _packer(self, transfer: Transfer) -> Packer:
        rate, level = self.window.bytes_per_s, None
        if rate is None or rate < _SLOW_BYTES_PER_S:
            level = _SLOW_LINE_LEVEL
        elif not transfer.frame.is_weights:  # on a fast line, the CPU limits a copy
            level = _FAST_LINE_LEVEL
        number, self._next_number = self._next_number, (self._next_number + 1) % wire.NUMBERS
        return Packer(number, transfer.data, transfer.scope, self._cache, level)

    def _finish(self, transfer: Transfer) -> None:
        self._turns.close(transfer)
        del self._by_lane[transfer.lane]
        self._on_done(transfer)
