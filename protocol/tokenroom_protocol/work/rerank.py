"""Reranking: scores how well each of some documents answers a query."""

from typing import Annotated

from pydantic import Field

from tokenroom_protocol.wire import Flag, Text
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Demand, Result, Work
from tokenroom_protocol.work.embed import MOST_TEXTS


class RerankResult(Result):
    """One score for each document, in their order."""

    scores: list[float]
    """From 0 to 1. Only the scores of one model can be compared."""

    @property
    def ranking(self) -> list[int]:
        """The documents' indexes, the best first."""
        return sorted(range(len(self.scores)), key=lambda index: -self.scores[index])


class RerankRequest(Work[RerankResult]):
    """A query and its documents. One card scores them all, so that one model does."""

    documents: Annotated[
        list[Text], Field(alias="rerank", min_length=1, max_length=MOST_TEXTS, fail_fast=True)
    ]
    query: Annotated[Text, Field(min_length=1)]
    truncate: Flag = True
    """Cut a document that exceeds the context, rather than refuse it."""

    def demand(self) -> Demand:
        sizes = [(len(self.query) + len(text)) / BYTES_PER_TOKEN for text in self.documents]
        return Demand(prompt_tokens=int(sum(sizes)), context_tokens=int(max(sizes)))
