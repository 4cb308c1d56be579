"""Counts how requests ended, and keeps the latest ones, without their text, for the overview."""

from collections import Counter, deque

from tokenroom_bridge.jobs.job import Job, milliseconds
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.overview import Finished
from tokenroom_protocol.work.base import Result

_KEPT_REQUESTS = 50
_MOST_OUTCOMES = 32  # a box may name any error code
_NAME_CHARS = 120


class History:
    def __init__(self) -> None:
        self.outcomes = Counter[str]()
        self._recent: deque[tuple[float, dict[str, object]]] = deque(maxlen=_KEPT_REQUESTS)

    def add(self, job: Job, outcome: Result | TokenroomError, now: float) -> None:
        code = outcome.code if isinstance(outcome, TokenroomError) else "ok"
        is_known = code in self.outcomes or len(self.outcomes) < _MOST_OUTCOMES
        self.outcomes[code if is_known else "other"] += 1
        if job.attempt is not None:
            job.attempts.record(job.attempt, code, now)
        fields: dict[str, object] = {
            "request_id": job.request.key.request_id[:_NAME_CHARS],
            "model": job.model[:_NAME_CHARS],
            "kind": job.request.kind.name,
            "outcome": code,
            "member": job.request.requester.member,
            "elapsed_ms": milliseconds(now - job.request.received_at),
            "tries": job.attempts.tries,
        }
        if isinstance(outcome, Result):
            fields["queue_ms"], fields["first_token_ms"] = outcome.queue_ms, outcome.first_token_ms
            fields["prompt_tokens"] = outcome.usage.prompt_tokens
            fields["completion_tokens"] = outcome.usage.completion_tokens
        self._recent.appendleft((now, fields))

    def recent(self, now: float) -> list[Finished]:
        return [
            Finished.model_validate(fields | {"age_ms": milliseconds(now - ended_at)})
            for ended_at, fields in self._recent
        ]
