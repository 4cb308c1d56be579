"""Streams the console's chat as JSON lines, which also name the card that finished it."""

from tokenroom_gateway.agents.transcript import StepDelta
from tokenroom_gateway.dialects.encoding import json_line
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.chat import ChatResult


class ConsoleWriter(Writer[ChatResult]):
    """Writes one JSON object a line: the deltas, then `done` or `error`. It always streams."""

    stream_type = "application/x-ndjson"

    def write_body(self, result: ChatResult) -> Json:
        return {"done": result.model_dump(by_alias=True, exclude={"content", "reasoning"})}

    def write_start(self, model: str) -> bytes:
        return b""

    def write_delta(self, delta: Delta) -> bytes:
        if isinstance(delta, StepDelta):
            return json_line(delta.to_payload() | {"step": delta.step})
        stand_in = {"fallbackFor": delta.fallback_for} if delta.fallback_for else {}
        return json_line(delta.to_payload() | stand_in)

    def write_keepalive(self) -> bytes:
        return json_line({})

    def write_end(self, result: ChatResult) -> bytes:
        return json_line(self.write_body(result))

    def write_error(self, error: TokenroomError) -> bytes:
        return json_line({"error": openai_error(error)})
