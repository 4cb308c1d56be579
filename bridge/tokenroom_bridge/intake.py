"""The requesters' side of the bridge: new requests, resumes, cancels and absences."""

from tokenroom_bridge.jobs import Job, JobKey, failure_frame
from tokenroom_bridge.roster import Roster
from tokenroom_bridge.scheduler import Scheduler
from tokenroom_protocol.errors import (
    BadRequestError,
    OverloadedError,
    RequestCancelledError,
    TokenroomError,
)
from tokenroom_protocol.frames import ROLES, Frame, Type, is_address
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.request import Resume, check_request_id, weigh
from tokenroom_protocol.work import read_work


class Intake:
    def __init__(self, scheduler: Scheduler, roster: Roster, limits: Limits) -> None:
        self.closed = False
        self._scheduler = scheduler
        self._roster = roster
        self._limits = limits
        self._absent_since: dict[str, float] = {}

    def take_request(self, frame: Frame) -> Frame | None:
        """Returns the refusal, if it is refused."""
        scheduler, key = self._scheduler, (frame.sender, frame.request_id)
        is_copy = frame.to not in (None, *ROLES) and "copyFor" in frame.payload
        if is_copy:
            owner = frame.payload["copyFor"]
            key = (owner if is_address(owner) else None, frame.request_id)
            if scheduler.active or key in scheduler.by_key:
                return None
        try:
            if "requestId" not in frame.payload:
                raise BadRequestError("`requestId` is missing.", {"param": "requestId"})
            check_request_id(frame.request_id, self._limits)
            seq = Resume.seq_in(frame.payload)
            if seq is None or not self._rejoin(key, seq):
                scheduler.add(self._new_job(key, frame, seq or 0))
        except TokenroomError as error:
            return None if is_copy else failure_frame(key, error)
        return None

    def cancel(self, frame: Frame) -> None:
        for job in self._scheduler.by_key.get((frame.sender, frame.request_id), []).copy():
            self._scheduler.fail(job, RequestCancelledError("The request was cancelled."))

    def heard_from(self, address: str | None) -> None:
        if address is not None:
            self._absent_since.pop(address, None)

    def peer_left(self, address: str, listened_s: float) -> None:
        if any(key[0] == address for key in self._scheduler.by_key):
            self._absent_since[address] = listened_s

    def tick(self, listened_s: float) -> None:
        patience_s = self._limits.resume_s
        gone = {a for a, since in self._absent_since.items() if listened_s - since >= patience_s}
        if not gone:
            return
        for address in gone:
            del self._absent_since[address]
        error = RequestCancelledError(
            f"The requester stayed away (limit resume_s: {patience_s:g})."
        )
        for job in self._scheduler.jobs():
            if job.key[0] in gone:
                self._scheduler.fail(job, error)

    def _rejoin(self, key: JobKey, seq: int) -> bool:
        scheduler = self._scheduler
        if (jobs := scheduler.by_key.get(key)) and not jobs[-1].attempts:
            jobs[-1].reader_has, jobs[-1].unsure_until = seq, 0
        # A finished one also from a bridge that has stood down.
        if transcript := jobs[-1].transcript if jobs else scheduler.finished.get(key):
            scheduler.actions += transcript.since(seq, Type.CLUSTER_CHUNK, key[1], to=key[0])
        return transcript is not None

    def _new_job(self, key: JobKey, frame: Frame, reader_has: int) -> Job:
        if self.closed:
            raise OverloadedError("The bridge is stopping. Retry soon.")
        weigh(frame.payload, self._limits)  # before the slower validation
        scheduler = self._scheduler
        job = Job.of(key, read_work(frame.payload), scheduler.now, self._limits)
        if not job.model and scheduler.active and self._roster.default_candidates():
            job.model = self._roster.default_model()
        job.reader_has = reader_has
        job.takes_batches = frame.sender is not None and frame.payload.get("batches") is True
        return job
