"""What every dialect's routes do with an HTTP request."""

from starlette.requests import Request
from starlette.responses import Response

from tokenroom_gateway import desk
from tokenroom_gateway.dialects.reading import Given
from tokenroom_gateway.reply import ChatReply, Writer, while_client_stays
from tokenroom_protocol.answer import EmbedResult
from tokenroom_protocol.request import ChatRequest
from tokenroom_protocol.work import CountRequest, EmbedRequest


async def body_of(request: Request) -> Given:
    return Given(await desk.body_of(request))


def answer(
    request: Request,
    chat: ChatRequest,
    writer: Writer,
    *,
    latest: bool = False,
    headers: dict[str, str] | None = None,
) -> Response:
    backend = desk.backend_of(request, latest=latest)
    return ChatReply(backend, chat, writer, desk.limits_of(request), headers or {})


async def embed(request: Request, work: EmbedRequest, *, latest: bool = False) -> EmbedResult:
    return await while_client_stays(request, desk.backend_of(request, latest=latest).embed(work))


async def count_tokens(request: Request, chat: ChatRequest) -> int:
    counting = desk.backend_of(request).count_tokens(CountRequest(model=chat.model, count=chat))
    return (await while_client_stays(request, counting)).usage.prompt_tokens
