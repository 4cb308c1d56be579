"""What became of the latest requests, and the overview that shows it."""

from collections import Counter, deque

from tokenroom_bridge.jobs import Job, milliseconds
from tokenroom_bridge.pace import Rate
from tokenroom_bridge.roster import Box
from tokenroom_protocol.answer import EmbedResult
from tokenroom_protocol.frames import Payload
from tokenroom_protocol.overview import BoxLoad, CardLoad, Finished

_KEPT_REQUESTS = 50
_MOST_OUTCOMES = 32  # a box may name any error code
_NAME_CHARS = 120


class History:
    def __init__(self) -> None:
        self.outcomes = Counter[str]()
        self.failovers = 0
        self._recent: deque[tuple[float, Payload]] = deque(maxlen=_KEPT_REQUESTS)

    def add(self, job: Job, response: Payload, now: float) -> None:
        outcome, usage = response.get("errorCode", "ok"), response["ok"] and response["usage"]
        is_known = outcome in self.outcomes or len(self.outcomes) < _MOST_OUTCOMES
        self.outcomes[outcome if is_known else "other"] += 1
        job.note_try(outcome, now)
        entry = {
            "requestId": job.key[1][:_NAME_CHARS],
            "model": job.model[:_NAME_CHARS],
            "kind": "embed" if job.kind is EmbedResult else "chat",
            "outcome": outcome,
            "elapsedMs": milliseconds(now - job.received_at),
            "tries": job.tries,
        }
        if usage:
            entry["queueMs"], entry["firstTokenMs"] = (
                response["queueMs"],
                response.get("firstTokenMs"),
            )
            entry["promptTokens"] = usage["prompt_tokens"]
            entry["completionTokens"] = usage["completion_tokens"]
        self._recent.appendleft((now, entry))

    def recent(self, now: float) -> list[Finished]:
        return [
            Finished.from_payload(entry | {"ageMs": milliseconds(now - at)})
            for at, entry in self._recent
        ]


def load_of(box: Box) -> BoxLoad:
    cards = [
        CardLoad(
            **dict(card.shown()),
            left_out=card.left_out,
            running=card.load,
            reads_per_s=_per_s(card.pace.reading),
            writes_per_s=_per_s(card.pace.writing),
        )
        for card in box.cards.values()
    ]
    return BoxLoad(node=box.report.node, online=box.lost_at is None, cards=cards)


def _per_s(rate: Rate) -> float | None:
    return round(1 / rate.alone_s, 1) if rate.alone_s else None
