"""What every dialect's routes do with an HTTP request."""

from starlette.requests import Request
from starlette.responses import Response

from tokenroom_gateway import caller
from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.reply import ChatReply, Writer, while_client_stays
from tokenroom_protocol.work.base import AnyResult, Work
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.count import CountRequest


async def body_of(request: Request) -> JsonField:
    return JsonField(await caller.body_of(request))


def answer(
    request: Request,
    chat: ChatRequest,
    writer: Writer,
    *,
    latest: bool = False,
    headers: dict[str, str] | None = None,
) -> Response:
    backend = caller.backend_of(request, latest=latest)
    return ChatReply(backend, chat, writer, caller.limits_of(request), headers or {})


async def run(request: Request, work: Work[AnyResult], *, latest: bool = False) -> AnyResult:
    """Return the result of work that does not stream. It is cancelled if the client leaves."""
    return await while_client_stays(request, caller.backend_of(request, latest=latest).run(work))


async def count_tokens(request: Request, chat: ChatRequest) -> int:
    return (await run(request, CountRequest(count=chat))).usage.prompt_tokens
