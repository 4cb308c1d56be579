"""The routes under /v1/channels, which list the alert channels and send messages to them."""

from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.monitoring.channels import Channel
from tokenroom_gateway.reply import json_response
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten


def channel_routes(channels: Mapping[str, Channel], limits: Limits) -> list[Route]:
    def need_channels() -> None:
        if not channels:
            raise HttpError(503, "no_channels", "No channel is set up. Set TOKENROOM_CHANNELS.")

    async def names(_: Request) -> Response:
        return json_response({"channels": list(channels)})

    async def status(_: Request) -> Response:
        need_channels()
        states = {n: "connected" if c.connected else "disconnected" for n, c in channels.items()}
        return json_response({"channels": states})

    async def send(request: Request) -> Response:
        need_channels()
        caller_of(request).refuse_limited_key("send messages")
        body = (await read_body(request)).mapping()
        target, message = (_text(body, field, limits) for field in ("target", "message"))
        if target not in channels:
            known = f"There are: {shorten(', '.join(channels), 600)}."
            raise HttpError(404, "unknown_channel", f"No channel is {shorten(target)!r}. {known}")
        if not await channels[target].send(message):
            fix = "Check its URL, and that its receiver is up."
            raise HttpError(502, "not_delivered", f"{target!r} did not take the message. {fix}")
        return json_response({"status": "sent", "target": target})

    return [
        Route("/v1/channels", names),
        Route("/v1/channels/status", status),
        Route("/v1/channels/send", send, methods=["POST"]),
    ]


def _text(body: Mapping[str, object], field: str, limits: Limits) -> str:
    value, most = body.get(field), limits.channel_message_chars
    if not isinstance(value, str) or not value.strip():
        raise BadRequestError(f"`{field}` should be a text that is not empty.", {"param": field})
    if len(value) > most:
        message = f"`{field}` is too long (limit channel_message_chars: {most})."
        raise BadRequestError(message, {"param": field})
    return value
