"""Turns a text into token ids on a card, or ids into text. It takes no slot."""

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.errors import OverloadedError
from tokenroom_protocol.work.tokenize import TokenizeRequest, TokenizeResult


async def serve(run: Run[TokenizeResult], request: TokenizeRequest) -> TokenizeResult:
    if not run.card.warm:
        raise OverloadedError(f"The model {run.card.model!r} is starting. Retry soon.")
    return await tokenize(run.card, request)


async def tokenize(card: Card, request: TokenizeRequest) -> TokenizeResult:
    async with card.traffic.counting:
        with card.traffic.own_request():
            return await card.engine.tokenize(card.engine_model, request)
