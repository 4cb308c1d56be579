"""Counts each request as it ends. It is on the request's path, so it only adds integers."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Result

DAY_S = 24 * 3600
# The labels for requests without a named key or a known model. No key's name has parentheses.
UNNAMED_KEY = "(unnamed)"
OTHER_MODEL = "(other)"
FIRST_TOKEN_BOUNDS_MS = (10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 120_000)

# Only a model that exists can fail in these ways.
_MODEL_FAILURES = {"context_exceeded", "model_error", "box_offline"}
_REFUSALS = {"bad_request", "forbidden", "model_unavailable", "overloaded"}
_OUTCOMES = _MODEL_FAILURES | _REFUSALS | {"cancelled", "timeout", "unreachable"}

RecentRows = dict[tuple[int, str, str], list[int]]
"""The numbers of `usage_file.COUNTS`, by UTC day since 1970, model and key."""


class ModelTotals:
    """One model's counts since this process started, for the metrics."""

    def __init__(self) -> None:
        self.outcomes = Counter[str]()
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.first_tokens = [0] * (len(FIRST_TOKEN_BOUNDS_MS) + 1)
        self.first_token_ms = 0


class RequestCounters:
    def __init__(self, limits: Limits) -> None:
        self.totals: defaultdict[str, ModelTotals] = defaultdict(ModelTotals)
        self.refusals = Counter[int]()
        """The requests that were refused before they reached a model, by HTTP status."""
        self._max_models = limits.usage_models
        self._models: set[str] = set()
        self._recent: RecentRows = {}

    def add_models(self, models: Iterable[str]) -> None:
        """Give these existing models their own rows and labels. All other names share one."""
        for model in models:
            if model and len(self._models) < self._max_models:
                self._models.add(model)

    def answered(self, key: str | None, result: Result) -> None:
        self.add_models([result.model])
        totals, row = self._count(result.model, key, "ok")
        usage = result.usage
        prompt, completion = usage.prompt_tokens, usage.completion_tokens
        cached = usage.cached_tokens or 0
        row[2] += prompt
        row[3] += cached
        row[4] += completion
        totals.prompt_tokens += prompt
        totals.cached_tokens += cached
        totals.completion_tokens += completion
        if (waited_ms := result.first_token_ms) is not None:
            totals.first_tokens[bisect_left(FIRST_TOKEN_BOUNDS_MS, waited_ms)] += 1
            totals.first_token_ms += waited_ms

    def failed(self, key: str | None, model: str, code: str) -> None:
        if code in _MODEL_FAILURES:
            self.add_models([model])
        _, row = self._count(model, key, code if code in _OUTCOMES else "other")
        row[1] += code != "cancelled"

    def take_recent(self) -> RecentRows:
        """Return the usage since the last call, for the usage file."""
        recent, self._recent = self._recent, {}
        return recent

    def _count(self, model: str, key: str | None, outcome: str) -> tuple[ModelTotals, list[int]]:
        if model not in self._models:
            model = OTHER_MODEL
        row_key = (int(time.time()) // DAY_S, model, key or UNNAMED_KEY)
        if (row := self._recent.get(row_key)) is None:
            row = self._recent[row_key] = [0, 0, 0, 0, 0]
        row[0] += 1
        totals = self.totals[model]
        totals.outcomes[outcome] += 1
        return totals, row
