"""Follows one request from the client's side: which chunks have come, and what to send again."""

import asyncio
import io
import time
from dataclasses import replace
from typing import Any

from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.jobs import TextChecksum
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Chunk, ClusterRequest
from tokenroom_protocol.payloads import RawOutcome, RawWork
from tokenroom_protocol.work.base import Delta, OnDelta, Result, Work
from tokenroom_protocol.work.kinds import features_of, kind_of

_FIELD_NAME_BYTES = 128  # of `requestId`, `resumeFrom` and the like


class PendingRequest:
    def __init__(
        self, request_id: str, work: Work[Any], on_delta: OnDelta | None, limits: Limits
    ) -> None:
        self._message = ClusterRequest(
            request_id=request_id,
            to=Role.BRIDGES,
            work=RawWork.of(work),
            requester=work.requester,
            takes_batches=True,
            takes_progress=True,
        )
        own_fields = len(f"{request_id}{work.requester}".encode()) + _FIELD_NAME_BYTES
        self.size = self._message.work.size(limits, spare_bytes=own_fields)
        self.features = features_of(work)
        self.outcome: asyncio.Future[Result | TokenroomError] = asyncio.Future()
        self.sent = False
        self.answered = False
        self.started_at = self.progress_at = time.monotonic()
        self.bridge_silent_s = 0.0
        self._result_type = kind_of(work).result
        self._on_delta = on_delta if work.streams else None
        self._next_seq = 0
        self._content, self._reasoning = io.StringIO(), io.StringIO()
        self._logprob_count = 0
        self._checksum = TextChecksum()
        self._asked_again_from: int | None = None

    def message(self) -> ClusterRequest:
        """Return the message that starts the request, or resumes it."""
        self.sent = True
        # Always a resume: if a frozen relay delivers it late, it must not start a second job.
        return replace(self._message, resume_from=self._next_seq)

    def take_chunk(self, chunk: Chunk) -> ClusterRequest | None:
        """Deliver the chunk if it is the next. Return the message to send if some are missing."""
        expected = self._next_seq
        if chunk.seq > expected and self._asked_again_from != expected:
            self._asked_again_from = expected
            return self.message()
        # Another checksum means that the chunk belongs to another run of the model.
        if chunk.seq == expected and chunk.checksum_before == self._checksum.value:
            self.progress_at = time.monotonic()
            self._deliver(chunk.delta)
        return None

    def take_response(self, raw: RawOutcome) -> None:
        self.answered = True
        outcome = raw.read(self._result_type)
        if isinstance(outcome, Result) and self._on_delta:
            outcome = self._finish_stream(outcome)
        self.end(outcome)

    def end(self, outcome: Result | TokenroomError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def _finish_stream(self, result: Result) -> Result | TokenroomError:
        """Deliver the text that no chunk brought. Through a plain relay, that is all of it."""
        content, reasoning = self._content.getvalue(), self._reasoning.getvalue()
        whole = result.as_delta()
        if not (whole.content.startswith(content) and whole.reasoning.startswith(reasoning)):
            return BoxOfflineError("The answer broke off and could not be continued.")
        texts = (whole.content[len(content) :], whole.reasoning[len(reasoning) :])
        if (logprobs := whole.logprobs[self._logprob_count :]) or any(texts):
            self._deliver(Delta(*texts, result.model, result.node, result.gpu, logprobs))
        return result

    def _deliver(self, delta: Delta) -> None:
        self._next_seq += 1
        self._content.write(delta.content)
        if delta.reasoning:
            self._reasoning.write(delta.reasoning)
        self._logprob_count += len(delta.logprobs)
        self._checksum.add(delta)
        if self._on_delta:
            self._on_delta(delta)
