"""Words an answer for the console's chat. No dialect can say which card finished a stream."""

from starlette.responses import Response

from tokenroom_gateway.dialects.encoding import one_line
from tokenroom_gateway.dialects.openai.errors import error_object, error_response
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.chat import ChatResult


class ChatLines:
    """One JSON object a line: the deltas, then `done` or `error`."""

    stream_type = "application/x-ndjson"

    def whole(self, result: ChatResult) -> Response:
        text = Delta(result.content, result.reasoning or "")
        return Response(self.piece(text) + self.closing(result), media_type=self.stream_type)

    def refusal(self, error: TokenroomError) -> Response:
        return error_response(error)

    def opening(self, model: str) -> bytes:
        return b""

    def piece(self, delta: Delta) -> bytes:
        return _line(delta.to_payload())

    def nothing(self) -> bytes:
        return _line({})

    def closing(self, result: ChatResult) -> bytes:
        return _line({"done": result.model_dump(by_alias=True, exclude={"content", "reasoning"})})

    def failure(self, error: TokenroomError) -> bytes:
        return _line({"error": error_object(error)})


def _line(value: object) -> bytes:
    return one_line(value) + b"\n"
