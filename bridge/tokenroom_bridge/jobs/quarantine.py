"""Refuses for a while the requests that crashed engines, because SDKs retry by themselves."""

from tokenroom_bridge.jobs.job import Job
from tokenroom_protocol.errors import ModelError
from tokenroom_protocol.limits import Limits

_MOST_REQUESTS = 1024


class Quarantine:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._until: dict[bytes, float] = {}

    def add(self, job: Job, now: float) -> ModelError:
        """Quarantine the job's request, and return the error for it."""
        self._until[_digest(job)] = now + self._limits.quarantine_s
        if len(self._until) > _MOST_REQUESTS:
            del self._until[next(iter(self._until))]
        return self._error()

    def check(self, job: Job, now: float) -> None:
        if self._until:
            self._until = {digest: until for digest, until in self._until.items() if until > now}
            if _digest(job) in self._until:
                raise self._error()

    def _error(self) -> ModelError:
        return ModelError(
            "The engine crashed twice on this request, so it is refused for a while "
            f"(limit quarantine_s: {self._limits.quarantine_s:g}). Change the request."
        )


def _digest(job: Job) -> bytes:
    return job.request.work.with_options(job.model, stream=False).digest()
