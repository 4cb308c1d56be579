"""Runs `llm_request`s, and keeps their output for whoever lost contact and asks again."""

import asyncio
import time
from dataclasses import dataclass

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.room.batching import Batcher
from tokenroom_common.request_log import RequestLog
from tokenroom_common.transcript import FinishedJobs, Transcript
from tokenroom_protocol import cards
from tokenroom_protocol.answer import Delta, Result
from tokenroom_protocol.errors import (
    BadRequestError,
    BoxOfflineError,
    ModelError,
    TokenroomError,
)
from tokenroom_protocol.frames import Frame, Payload, Type
from tokenroom_protocol.interfaces import Link, OnDelta
from tokenroom_protocol.jobs import Dispatch, HeldJob
from tokenroom_protocol.request import Resume, check_request_id
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work import CountRequest, EmbedRequest, Work, read_work

log = structlog.get_logger()

_Key = tuple[str | None, str]
_ANY_BRIDGE = ""  # a dispatch is keyed by its id alone, so that another bridge can rejoin it


@dataclass(eq=False)
class _Job:
    key: _Key
    reply_to: str | None
    request: Work
    dispatch: Dispatch
    transcript: Transcript
    progress_at: float
    batches: bool
    wanted: bool = True

    @property
    def request_id(self) -> str:
        """As its requester knows it."""
        return self.dispatch.job.request_id if self.dispatch.job else self.key[1]


class Jobs:
    def __init__(self, box: Box, link: Link) -> None:
        self.term = 0
        """The highest that a bridge has shown. Whoever shows a lower one has been replaced."""
        self._box = box
        self._log = RequestLog("box", box.limits)
        self._link = Batcher(link, box.limits.batch_s)
        self._running: dict[_Key, dict[_Job, asyncio.Task[Payload]]] = {}
        self._finished = FinishedJobs(box.limits)
        self._unacknowledged: dict[_Key, _Job] = {}

    def take(self, frame: Frame) -> None:
        try:
            check_request_id(frame.request_id, self._box.limits)
            # Only our own peers say who they are; a program's `job` or `gpu` means something else.
            dispatch = Dispatch.from_payload(frame.payload) if frame.sender else Dispatch()
            if dispatch.job and not self._obeys(dispatch.term):
                return
            for attempt_id in dispatch.done or ():
                self._forget(attempt_id)
            key = (_ANY_BRIDGE if dispatch.job else frame.sender, frame.request_id)
            seq = Resume.seq_in(frame.payload)
            if dispatch.job:  # a frozen relay may deliver the original after its repeat
                seq = seq or 0
            if seq is None or not self._rejoin(key, frame.sender, dispatch, seq):
                self._start(key, frame, dispatch, seq)
        except TokenroomError as error:
            if len(frame.request_id) <= self._box.limits.payload_bytes // 6:  # else it cannot fit
                self._link.send(frame.reply(Type.RESPONSE, self._signed(error.to_payload())))

    def cancel(self, frame: Frame) -> None:
        """Also the acknowledgement of a finished job."""
        if self._obeys(frame.payload.get("term")):
            self._forget(frame.request_id)

    def _forget(self, attempt_id: str) -> None:
        key = (_ANY_BRIDGE, attempt_id)
        self._unacknowledged.pop(key, None)
        self._finished.forget(key)
        for job, task in self._running.get(key, {}).items():
            job.wanted = False
            task.cancel()

    def tell(self, asked: Frame) -> None:
        """Lists, for a bridge, the dispatches that it may have to adopt or stop."""
        if not self._obeys(asked.payload.get("term")):
            return
        running = [job for jobs in self._running.values() for job in jobs if job.wanted]
        for job in [*self._unacknowledged.values(), *running]:
            if info := job.dispatch.job:
                allowed_ms = info.chunk_deadline_ms if job.transcript.lines else info.deadline_ms
                left_ms = allowed_ms - round((time.monotonic() - job.progress_at) * 1000)
                held = HeldJob(
                    request=job.request.to_payload(),
                    gpu=job.dispatch.gpu or "",
                    job=info.model_copy(update={"deadline_ms": max(left_ms, 0)}),
                )
                payload = {"requestId": job.key[1], "held": held.to_payload()}
                self._link.send(Frame(Type.RESPONSE, payload, to=asked.sender))
        self._link.send(asked.reply(Type.RESPONSE, {"held": None}))

    async def cancel_all(self) -> None:
        tasks = [task for jobs in self._running.values() for task in jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def expire(self) -> None:
        self._finished.expire(time.monotonic())
        self._unacknowledged = {
            k: j for k, j in self._unacknowledged.items() if self._finished.get(k)
        }

    def _obeys(self, term: object) -> bool:
        if not isinstance(term, int) or not self.term <= term < 2**52:
            return False
        self.term = term
        return True

    def _rejoin(self, key: _Key, sender: str | None, dispatch: Dispatch, seq: int) -> bool:
        transcript = self._finished.get(key)
        if jobs := self._running.get(key):
            job = next(reversed(jobs))
            job.reply_to, job.batches, transcript = sender, bool(dispatch.batches), job.transcript
        for earlier in transcript.since(seq, Type.CHUNK, key[1], sender) if transcript else ():
            self._link.send(earlier)
        return transcript is not None

    def _start(self, key: _Key, frame: Frame, dispatch: Dispatch, resume_from: int | None) -> None:
        first_seq = dispatch.job.first_seq if dispatch.job else 0
        if resume_from is not None and resume_from > first_seq:
            raise BoxOfflineError(f"The box {self._box.node!r} no longer holds this job.")
        request = read_work(frame.payload)
        transcript, batches = Transcript(first_seq), bool(dispatch.batches)
        job = _Job(key, frame.sender, request, dispatch, transcript, time.monotonic(), batches)
        task = asyncio.create_task(self._run(job))
        self._running.setdefault(key, {})[job] = task
        # Not a `finally` in the task: one cancelled before its first step would never reach it.
        task.add_done_callback(lambda _: self._finish(job, task))

    async def _run(self, job: _Job) -> Payload:
        kind, transcript = Type.CHUNK, job.transcript

        def send_chunk(delta: Delta) -> None:
            may_wait = job.batches and bool(transcript.lines)  # a first token never does
            transcript.add(payload := delta.to_payload(), job.key[1])
            chunk, job.progress_at = Frame(kind, payload, job.reply_to), time.monotonic()
            if may_wait:
                self._link.hold(chunk, len(delta.content) + len(delta.reasoning))
            else:
                self._link.send(chunk)

        try:
            result = await self._answer(job, send_chunk)
        except TokenroomError as error:
            return error.to_payload()
        except Exception:
            log.exception("job_failed", request=shorten(job.request_id, 80))
            return ModelError("The box agent failed; its log says where.").to_payload()
        return result.to_payload() | {"ok": True}

    async def _answer(self, job: _Job, on_delta: OnDelta) -> Result:
        if isinstance(job.request, CountRequest):
            return await self._box.count_tokens(job.request, job.dispatch)
        if not isinstance(job.request, EmbedRequest):
            return await self._box.chat(job.request, on_delta, job.dispatch)
        result = await self._box.embed(job.request, job.dispatch)
        fitting = self._box.limits.payload_bytes // (max(map(len, result.embeddings)) + len('"",'))
        if len(result.embeddings) > fitting:
            raise BadRequestError(
                f"Only {fitting} of these vectors fit one answer (limit frame_bytes). "
                "Send fewer texts at once.",
                {"param": "embed"},
            )
        return result

    def _finish(self, job: _Job, task: asyncio.Task[Payload]) -> None:
        del self._running[job.key][job]
        if not self._running[job.key]:
            del self._running[job.key]
        if not job.wanted:
            self._log.ended(job.request_id, "cancelled", model=job.request.model)
            return
        stopping = BoxOfflineError(f"The box {self._box.node!r} is stopping.")
        payload = stopping.to_payload() if task.cancelled() else task.result()
        if self._log.verbose or not payload["ok"]:
            fields = {"model": job.request.model, "ms": payload.get("elapsedMs")}
            self._log.ended(job.request_id, payload.get("errorCode", "ok"), **fields)
        payload = self._signed(payload) | {"requestId": job.key[1]}
        job.transcript.response = Frame(Type.RESPONSE, payload, to=job.reply_to)
        self._finished.keep(job.key, job.transcript, time.monotonic())
        if job.dispatch.job:
            self._unacknowledged[job.key] = job
        self._link.send(job.transcript.response)

    def _signed(self, payload: Payload) -> Payload:
        return payload | {"instanceId": cards.instance_id(self._box.node), "node": self._box.node}
