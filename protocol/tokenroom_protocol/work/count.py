"""Counting: tells how many tokens a chat's prompt has, without answering it."""

from pydantic import Field, model_validator

from tokenroom_protocol.work.base import Demand, Result, Usage, Work
from tokenroom_protocol.work.chat import ChatRequest, estimate_tokens


class CountResult(Result):
    """The size of a prompt, in `usage.prompt_tokens`."""

    estimated: bool = False
    """True if the engine cannot count without generating."""


class CountRequest(Work[CountResult]):
    """A chat whose prompt is to be counted."""

    chat: ChatRequest = Field(alias="count")

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_chats_model(cls, data: object) -> object:
        if isinstance(data, dict) and not data.get("model"):
            match data.get("count") or data.get("chat"):
                case {"model": str(name)} | ChatRequest(model=str(name)) if name:
                    return data | {"model": name}
        return data

    def demand(self) -> Demand:
        return Demand(self.chat.demand().capabilities)

    def estimate(self) -> CountResult:
        """Return a rough count, for when no engine can be asked."""
        tokens = estimate_tokens(self.chat)
        usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
        return CountResult(model=self.model or "", usage=usage, estimated=True)
