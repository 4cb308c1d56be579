"""Answers the requests that come from the room, and keeps their output for resuming."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import structlog

from tokenroom_boxagent.room.finished_streams import FinishedStreams
from tokenroom_boxagent.room.request_output import Batcher, Output
from tokenroom_boxagent.serving.backend import BoxBackend
from tokenroom_boxagent.serving.run import Run
from tokenroom_common.request_log import RequestLog
from tokenroom_common.transcript import FinishedTranscripts, Transcript
from tokenroom_protocol import cards, messages
from tokenroom_protocol.errors import BoxOfflineError, ModelError, TokenroomError
from tokenroom_protocol.frames import check_request_id
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.payloads import RawOutcome, RawWork
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Result

log = structlog.get_logger()

_Key = tuple[str | None, str]
"""The sender's address and the request's id."""
_ANY_BRIDGE = ""  # stands for the sender of an attempt, so that another bridge can resume it


@dataclass(eq=False)
class _Request:
    key: _Key
    run: Run[Any]
    output: Output
    dropped: bool = False


class RoomRequests:
    def __init__(self, backend: BoxBackend, link: Link) -> None:
        self.term = 0
        """The highest term that a bridge has shown. A bridge with a lower one has been replaced."""
        self._backend = backend
        self._node, self._limits = backend.box.node, backend.box.limits
        self._log = RequestLog("box", self._limits)
        self._batcher = Batcher(link, self._limits.batch_s)
        self._running: dict[_Key, dict[_Request, asyncio.Task[Result | TokenroomError]]] = {}
        self._finished = FinishedTranscripts(self._limits)
        self._unacknowledged: dict[_Key, _Request] = {}
        self._streams = FinishedStreams(lambda name: bool(self._finished.get((_ANY_BRIDGE, name))))

    def take_request(self, message: messages.BoxRequest) -> None:
        """Start a request, or resume it if it is known."""
        job, seq = message.dispatch.job, message.resume_from
        try:
            check_request_id(message.request_id, self._limits)
            if message.error:
                raise message.error
            if job and not self.accept_term(message.dispatch.term):
                return
            for attempt_id in message.dispatch.done or ():
                self._drop(attempt_id)
            key = (_ANY_BRIDGE if job else message.sender, message.request_id)
            # Look an attempt up first: a frozen relay may deliver its start after its resume.
            if (seq is None and not job) or not self._resume(key, message):
                self._start(key, message)
        except TokenroomError as error:
            if len(message.request_id) <= self._limits.payload_bytes // 6:  # else no reply can fit
                Output(self._batcher, Transcript(message.request_id), message).finish(
                    self._outcome(error)
                )

    def take_drop(self, message: messages.DropAttempt) -> None:
        if self.accept_term(message.term):
            self._drop(message.request_id)

    def list_jobs(self, asked: messages.ListJobs) -> None:
        """Send a bridge the attempts that it may have to adopt or drop."""
        if not self.accept_term(asked.term):
            return
        running = [r for requests in self._running.values() for r in requests if not r.dropped]
        for request in [*self._unacknowledged.values(), *running]:
            run = request.run
            if job := run.dispatch.job:
                held = messages.HeldJob(
                    request_id=request.key[1],
                    to=asked.sender,
                    work=RawWork.of(run.work),
                    gpu=run.dispatch.gpu or "",
                    job=job.model_copy(update={"deadline_ms": round(run.seconds_left * 1000)}),
                )
                self._batcher.send(held)
        self._batcher.send(messages.EndOfJobs(request_id=asked.request_id, to=asked.sender))

    def recall(self, asked: messages.RecallJob) -> None:
        if held := self._streams.find(asked):
            self._batcher.send(held)

    def expire(self) -> None:
        self._finished.expire(time.monotonic())
        self._streams.expire()
        kept = self._unacknowledged.items()
        self._unacknowledged = {key: request for key, request in kept if self._finished.get(key)}

    async def cancel_all(self) -> None:
        tasks = [task for requests in self._running.values() for task in requests.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def accept_term(self, term: int) -> bool:
        """Return whether a bridge of this term is to be obeyed."""
        self.term = max(self.term, term)
        return term == self.term

    def _drop(self, attempt_id: str) -> None:
        key = (_ANY_BRIDGE, attempt_id)
        finished = self._unacknowledged.pop(key, None)
        # A stream stays: other work can be done again, but half of an answer may not be continued.
        if finished and not finished.run.has_sent_text:
            self._finished.forget(key)
        for request, task in self._running.get(key, {}).items():
            request.dropped = True
            task.cancel()

    def _resume(self, key: _Key, message: messages.BoxRequest) -> bool:
        """Send what the sender lacks. Return False if we do not hold the request."""
        transcript = self._finished.get(key)
        if requests := self._running.get(key):
            if (request := next(reversed(requests))).dropped:
                raise _stopped()
            output = request.output
            output.redirect(message)
            transcript = output.transcript
        if transcript is not None:
            Output(self._batcher, transcript, message).repeat(message.resume_from or 0)
        return transcript is not None

    def _start(self, key: _Key, message: messages.BoxRequest) -> None:
        first_seq = message.dispatch.job.first_seq if message.dispatch.job else 0
        if (message.resume_from or 0) > first_seq:
            raise BoxOfflineError(f"The box {self._node!r} no longer holds this job.")
        output = Output(self._batcher, Transcript(message.request_id, first_seq), message)
        work, box = message.work.read(), self._backend.box
        run = Run(work, box, message.dispatch, output.send_delta, output.send_progress)
        request = _Request(key, run, output)
        task = asyncio.create_task(self._execute(request))
        self._running.setdefault(key, {})[request] = task
        # A `finally` in the task would not run if it were cancelled before its first step.
        task.add_done_callback(lambda _: self._finish(request, task))

    async def _execute(self, request: _Request) -> Result | TokenroomError:
        try:
            result: Result = await self._backend.execute(request.run)
            result.check_size(self._limits)
        except TokenroomError as error:
            return error
        except Exception:
            log.exception("job_failed", request=shorten(_client_id(request), 80))
            return ModelError("The box agent failed; its log says where.")
        return result

    def _finish(self, request: _Request, task: asyncio.Task[Result | TokenroomError]) -> None:
        key, model = request.key, request.run.work.model
        del self._running[key][request]
        if not self._running[key]:
            del self._running[key]
        if request.dropped:
            self._log.ended(_client_id(request), "cancelled", model=model)
            # A late message must not start it again: two runs' chunks would share one id.
            dropped = Transcript(key[1])
            dropped.finish(self._outcome(_stopped()))
            self._finished.keep(key, dropped, time.monotonic())
            return
        stopping = BoxOfflineError(f"The box {self._node!r} is stopping.")
        ending = stopping if task.cancelled() else task.result()
        if isinstance(ending, Result):
            self._log.ended(_client_id(request), "ok", model=model, ms=ending.elapsed_ms)
        else:
            self._log.ended(_client_id(request), ending.code, model=model)
        request.output.finish(self._outcome(ending))
        self._finished.keep(key, request.output.transcript, time.monotonic())
        if request.run.dispatch.job:
            self._unacknowledged[key] = request
            if isinstance(ending, Result) and request.run.has_sent_text:
                self._streams.add(key[1], model, request.run.dispatch)

    def _outcome(self, ending: Result | TokenroomError) -> RawOutcome:
        return RawOutcome.of(ending, instanceId=cards.instance_id(self._node), node=self._node)


def _stopped() -> BoxOfflineError:
    return BoxOfflineError("A bridge has stopped this attempt.")


def _client_id(request: _Request) -> str:
    """Return the id by which the client knows the request. All roles log that one."""
    job = request.run.dispatch.job
    return job.request_id if job else request.key[1]
