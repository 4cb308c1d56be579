"""One request as its sender follows it: which chunks came, and what to send again."""

import asyncio
import io
import time
from typing import Generic

from tokenroom_protocol.answer import AnyResult, ChatResult, Delta, read_response
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.frames import Frame, Payload, Role, Type
from tokenroom_protocol.interfaces import OnDelta
from tokenroom_protocol.jobs import TextSum


class Exchange(Generic[AnyResult]):
    def __init__(
        self, payload: Payload, size: int, kind: type[AnyResult], on_delta: OnDelta
    ) -> None:
        self.size = size
        self.outcome: asyncio.Future[AnyResult | TokenroomError] = asyncio.Future()
        self._kind = kind
        self.sent = False
        self.answered = False
        self.started_at = self.progress_at = time.monotonic()
        self.unheard_s = 0.0
        """For how long no bridge has said anything."""
        self._payload = payload
        self._on_delta = on_delta
        self._chunks = 0
        self._content, self._reasoning = io.StringIO(), io.StringIO()
        self._sum = TextSum()
        self._asked_from: int | None = None

    def request_frame(self) -> Frame:
        # Also the first time: a frozen relay may deliver the original after its repeat.
        payload = self._payload | {"resumeFrom": self._chunks}
        self.sent = True
        return Frame(Type.CLUSTER_REQUEST, payload, to=Role.BRIDGES)

    def take_chunk(self, payload: Payload) -> Frame | None:
        """Returns the request to send again if chunks went missing."""
        seq, expected = payload.get("seq"), self._chunks
        if not isinstance(seq, int) or seq < expected:
            return None
        if seq > expected:
            asked, self._asked_from = self._asked_from, expected
            return self.request_frame() if asked != expected else None
        if payload.get("after") != self._sum.value:  # it belongs to another run of the model
            return None
        self.progress_at = time.monotonic()
        self._deliver(Delta.from_payload(payload))
        return None

    def take_response(self, payload: Payload) -> None:
        self.answered = True
        outcome = read_response(payload, self._kind)
        broken = None
        if isinstance(outcome, ChatResult) and self._payload.get("stream"):
            broken = self._finish_stream(outcome)
        self.end(broken or outcome)

    def end(self, outcome: AnyResult | TokenroomError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def _finish_stream(self, result: ChatResult) -> TokenroomError | None:
        """Delivers what no chunk brought: through a plain relay, everything."""
        content, reasoning = self._content.getvalue(), self._reasoning.getvalue()
        whole_reasoning = result.reasoning or ""
        if not (result.content.startswith(content) and whole_reasoning.startswith(reasoning)):
            return BoxOfflineError("The answer broke off and could not be continued.")
        rest = (result.content[len(content) :], whole_reasoning[len(reasoning) :])
        if any(rest):
            self._deliver(Delta(*rest, result.model, result.node, result.gpu))
        return None

    def _deliver(self, delta: Delta) -> None:
        self._chunks += 1
        self._content.write(delta.content)
        if delta.reasoning:
            self._reasoning.write(delta.reasoning)
        self._sum.add(delta)
        self._on_delta(delta)
