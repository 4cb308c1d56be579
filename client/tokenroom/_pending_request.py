"""Follows one request from the client's side: which chunks have come, and what to send again."""

import asyncio
import contextlib
import io
import time
from typing import Any

from tokenroom_protocol.errors import BadRequestError, BoxOfflineError, TokenroomError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.jobs import ReceivedText, TextChecksum
from tokenroom_protocol.limits import PIECE_BYTES, Limits
from tokenroom_protocol.messages import Chunk, ClusterRequest
from tokenroom_protocol.payloads import RawOutcome, RawWork
from tokenroom_protocol.work.base import Delta, OnDelta, Result, TokenLogprob, Work
from tokenroom_protocol.work.kinds import features_of, kind_of

_FIELD_NAME_BYTES = 128  # of `requestId`, `resumeFrom` and the like
_MOST_MISMATCHES = 4  # an older bridge repeats the same answer each time


class PendingRequest:
    def __init__(
        self, request_id: str, work: Work[Any], on_delta: OnDelta | None, limits: Limits
    ) -> None:
        self._request_id, self._requester = request_id, work.requester
        self._work = RawWork.of(work)
        own_fields = len(f"{request_id}{work.requester}".encode()) + _FIELD_NAME_BYTES
        self.size = self._work.size(limits, spare_bytes=own_fields)
        self._spare_bytes = limits.payload_bytes - self.size - own_fields
        self.features = features_of(work)
        self.outcome: asyncio.Future[Result | TokenroomError] = asyncio.Future()
        self.sent = False
        self.answered = False
        self.may_be_uploading = False
        """Whether it is large, and no chunk has come since it was last sent."""
        self.resend_asked_at: float | None = None
        self.started_at = self.progress_at = time.monotonic()
        self.bridge_silent_s = 0.0
        self._result_type = kind_of(work).result
        self._on_delta = on_delta if work.streams else None
        self._next_seq = 0
        self._content, self._reasoning = io.StringIO(), io.StringIO()
        self._logprobs: list[TokenLogprob] = []
        self._attempt: int | None = None
        self._model: str | None = None
        self._written_by: object = None
        self._checksum = TextChecksum()
        self._asked_again_from: int | None = None
        self._foreign_checksums: list[int | None] = []
        self._foreign_answers = 0

    def message(self) -> ClusterRequest:
        """Return the message that starts the request, or resumes it."""
        self.sent, self.resend_asked_at = True, None
        self.may_be_uploading = self.size > PIECE_BYTES
        # Always a resume: if a frozen relay delivers it late, it must not start a second job.
        return ClusterRequest(
            request_id=self._request_id,
            to=Role.BRIDGES,
            work=self._work,
            requester=self._requester,
            resume_from=self._next_seq,
            received=self._received(),
            takes_batches=True,
            takes_progress=True,
        )

    def take_chunk(self, chunk: Chunk) -> ClusterRequest | None:
        """Deliver the chunk if it is the next. Return the message to send if some are missing."""
        expected = self._next_seq
        if chunk.seq > expected and self._asked_again_from != expected:
            self._asked_again_from = expected
            return self.message()
        if chunk.seq != expected:
            return None
        if chunk.checksum_before != self._checksum.value:
            return self._take_foreign_chunk(chunk)
        self.progress_at = time.monotonic()
        self._attempt, self.may_be_uploading = chunk.attempt, False
        self._model = chunk.delta.model or self._model
        self._written_by = chunk.written_by or self._written_by
        self._foreign_checksums.clear()
        self._foreign_answers = 0
        self._deliver(chunk.delta)
        return None

    def take_response(self, raw: RawOutcome) -> ClusterRequest | None:
        """End the request. Return the message to send instead if the answer is not our text's."""
        outcome = raw.read(self._result_type)
        if isinstance(outcome, Result) and self._on_delta and not self._finish_stream(outcome):
            self._foreign_answers += 1
            if self._foreign_answers <= _MOST_MISMATCHES:
                return self.message()
            outcome = BoxOfflineError("The answer broke off and could not be continued.")
        self.answered = True
        self.end(outcome)
        return None

    def end(self, outcome: Result | TokenroomError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def _take_foreign_chunk(self, chunk: Chunk) -> ClusterRequest | None:
        """Tell the bridge what we have, once for each other run of the model that is sent to us."""
        seen = self._foreign_checksums
        if chunk.checksum_before in seen or len(seen) >= _MOST_MISMATCHES:
            return None
        seen.append(chunk.checksum_before)
        return self.message()

    def _received(self) -> ReceivedText | None:
        """Return our part of the answer, if there is one and it fits a frame with the request."""
        if not self._next_seq:
            return None
        fields = {
            "content": self._content.getvalue(),
            "reasoning": self._reasoning.getvalue(),
            "logprobs": self._logprobs or None,
            "chunks": self._next_seq,
            "attempt": self._attempt,
            "model": self._model,
            "writtenBy": self._written_by,
        }
        with contextlib.suppress(BadRequestError):  # a chunk had a malformed field
            if (received := ReceivedText.from_payload(fields)).size <= self._spare_bytes:
                return received
        return None

    def _finish_stream(self, result: Result) -> bool:
        """Deliver the text that no chunk brought. Through a plain relay, that is all of it.

        Return False if the result does not begin with the text that has been delivered.
        """
        content, reasoning = self._content.getvalue(), self._reasoning.getvalue()
        whole = result.as_delta()
        if not (whole.content.startswith(content) and whole.reasoning.startswith(reasoning)):
            return False
        texts = (whole.content[len(content) :], whole.reasoning[len(reasoning) :])
        if (logprobs := whole.logprobs[len(self._logprobs) :]) or any(texts):
            writer = (result.model, result.node, result.gpu)
            self._deliver(Delta(*texts, *writer, logprobs, result.hosted))
        return True

    def _deliver(self, delta: Delta) -> None:
        self._next_seq += 1
        self._content.write(delta.content)
        if delta.reasoning:
            self._reasoning.write(delta.reasoning)
        self._logprobs += delta.logprobs
        self._checksum.add(delta)
        if self._on_delta:
            self._on_delta(delta)
