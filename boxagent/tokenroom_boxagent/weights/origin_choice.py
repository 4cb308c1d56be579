"""Finds who has a file, and chooses the fastest of them. All of it blocks."""

import math
import time
from collections.abc import Callable
from http import HTTPStatus

from tokenroom_boxagent.files.retry import Retries, TemporaryError
from tokenroom_boxagent.weights.exchange import Exchange, Mailbox
from tokenroom_boxagent.weights.origins import POLL_S, BoxOrigin, HubOrigin, Origin
from tokenroom_protocol import messages
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import printable, shorten
from tokenroom_protocol.weights import WeightFile, Weights

_MOST_BOXES, _TRIED_BOXES = 64, 3
_MOST_WRONG_FILES = 2  # one may be another origin's fault, or the line's
_WORTH_A_CHANGE = 1.2


class NobodyHasError(SetupError):
    """Neither a box nor the hub can supply a file."""


class OriginChoice:
    """The origins of one transfer. Each is measured by fetching a part of the file from it."""

    def __init__(
        self,
        weights: Weights,
        hub: HubOrigin | None,
        exchange: Exchange,
        offers: Mailbox,
        limits: Limits,
        while_waiting: Callable[[], None],
    ) -> None:
        self._weights = weights
        self._hub = hub
        self._exchange = exchange
        self._offers = offers
        self._limits = limits
        self._while_waiting = while_waiting
        self._boxes: dict[str, BoxOrigin] = {}
        self._asked_at = -math.inf
        self._started_at = self._advanced_at = time.monotonic()
        self._hub_retries = Retries()
        self._hub_has_answered = False
        self._hub_error: SetupError | None = None
        self._faults: dict[Origin, str] = {}

    def wait_for_one(self, file: WeightFile, left_bytes: int) -> Origin:
        """Return the origin to go on with. Raise if there is none, and none turns up in time."""
        limits, is_first = self._limits, not self._boxes
        # The boxes get a moment to answer, so that the hub is not asked in vain.
        hub_from = self._started_at + limits.heartbeat_s / 2
        while True:
            self._take_offers(0)
            origin = self._best(file, left_bytes, None)
            if isinstance(origin, BoxOrigin):
                return origin
            if origin and self._hub and (time.monotonic() >= hub_from or not self._can_ask):
                try:
                    self._hub.locate(file)
                    self._hub_has_answered = True
                    return origin
                except SetupError as error:
                    self.note_failure(origin, error)
                    continue
            if origin is None and self._hub and isinstance(self._hub_error, TemporaryError):
                self._wait_for_hub(self._hub_error)
                continue
            may_return = any(box.wrong_files < _MOST_WRONG_FILES for box in self._boxes.values())
            is_waiting_for_return = may_return and not is_first
            wait_s = limits.copy_wait_s if is_waiting_for_return else limits.box_silence_s
            is_late = time.monotonic() - self._advanced_at > wait_s
            if origin is None and (is_late or self._exchange.has_plain_relay):
                raise self._nobody_has(file)
            self._while_waiting()
            self._take_offers(POLL_S)

    def should_leave(self, origin: Origin, file: WeightFile, left_bytes: int) -> bool:
        """Whether another origin is faster, or has yet to be measured."""
        self._take_offers(0)
        return self._best(file, left_bytes, origin) is not origin

    def note_progress(self, origin: Origin | None = None) -> None:
        self._advanced_at = time.monotonic()
        if origin is self._hub:
            self._hub_retries = Retries()

    def note_failure(self, origin: Origin, error: SetupError) -> None:
        self._faults[origin] = error.message
        if isinstance(origin, BoxOrigin):
            self._take_offers(0)  # those that it made before it failed
            origin.files.clear()
            origin.bytes_per_s = 0
            if time.monotonic() - self._advanced_at > self._limits.copy_wait_s:
                origin.wrong_files = _MOST_WRONG_FILES  # it answers, but never delivers
        else:
            self._hub_error = error

    def note_wrong_file(self, origin: Origin, file: WeightFile, *, is_to_blame: bool) -> None:
        origin.wrong_files = _MOST_WRONG_FILES if is_to_blame else origin.wrong_files + 1
        self._faults[origin] = (
            f"What {shorten(origin.name)} sent of {file.name} does not have the library's SHA-256."
        )

    @property
    def _can_ask(self) -> bool:
        return self._exchange.is_up and not self._exchange.has_plain_relay

    def _best(self, file: WeightFile, left_bytes: int, current: Origin | None) -> Origin | None:
        origins: list[Origin] = [box for box in self._boxes.values() if file.sha256 in box.files]
        origins += [self._hub] if self._hub and self._hub_error is None else []
        fewest = min((origin.wrong_files for origin in origins), default=_MOST_WRONG_FILES)
        if fewest >= _MOST_WRONG_FILES:
            return None
        origins = [origin for origin in origins if origin.wrong_files == fewest]
        fastest = max(
            origins, key=lambda o: (o.bytes_per_s or 0) * (_WORTH_A_CHANGE if o is current else 1)
        )
        if left_bytes < (fastest.bytes_per_s or 0) * 2 * self._limits.copy_trial_s:
            return fastest  # it will be done before a trial could pay off
        tried = sum(bool(box.bytes_per_s) for box in self._boxes.values())
        untried = (o for o in origins if o.bytes_per_s is None)
        return next((o for o in untried if o is self._hub or tried < _TRIED_BOXES), fastest)

    def _take_offers(self, timeout_s: float) -> None:
        """Read the boxes' answers, and ask again now and then, for boxes come and go."""
        is_served = any(box.files for box in self._boxes.values())
        every_s = self._limits.search_s if is_served else self._limits.heartbeat_s
        if time.monotonic() - self._asked_at >= every_s and self._can_ask:
            self._asked_at = time.monotonic()
            files = [file.sha256 for file in self._weights.files]
            request_id = self._offers.request_id
            self._exchange.send(
                messages.FindWeights(request_id=request_id, to=Role.BOXES, files=files)
            )
        while taken := self._offers.take(timeout_s):
            offer, timeout_s = taken[0], 0
            if not isinstance(offer, messages.WeightsOffer) or offer.sender is None:
                continue
            if offer.sender not in self._boxes and len(self._boxes) < _MOST_BOXES:
                self._boxes[offer.sender] = BoxOrigin(
                    printable(offer.node),
                    offer.sender,
                    self._exchange,
                    self._limits,
                    self._while_waiting,
                )
            if box := self._boxes.get(offer.sender):
                box.files = set(offer.files)

    def _wait_for_hub(self, error: TemporaryError) -> None:
        """Pause before the hub is tried again, or give it up if it has never answered."""
        try:
            if not self._hub_has_answered and error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise error
            self._hub_retries.wait(error, self._while_waiting)
            self._hub_error = None
        except TemporaryError:
            self._hub = None

    def _nobody_has(self, file: WeightFile) -> NobodyHasError:
        faults = list(dict.fromkeys(self._faults.values()))[-3:]
        if self._exchange.has_plain_relay:
            faults.append("Boxes copy weights only through tokenroom's own relay.")
        elif not self._exchange.is_up:
            faults.append("This box is not connected to its relay.")
        elif not self._boxes:
            faults.append("No other box in the room has it.")
        return NobodyHasError(
            f"Cannot get {file.name} of {shorten(self._weights.source)!r}. {' '.join(faults)} "
            "Start a box that has the file, or put it into this box's model folder. "
            "If it has changed, add the model to the library again."
        )
