"""Learns from finished answers how fast each card is, and how long each model's requests are."""

import math
from dataclasses import dataclass, field

from tokenroom_protocol.work.base import Result

# Starting on a prompt takes about as long as reading this many tokens.
_START_TOKENS = 64
_LEAST_WEIGHT = 0.25


@dataclass
class TokenTime:
    """The seconds per token, as `alone_s * concurrency ** slowdown`, fitted to recent answers."""

    alone_s: float = 0.0
    """0 until it has been measured."""
    slowdown: float = 0.5
    """0 if requests do not slow each other down, and 1 if they take turns."""

    @property
    def tokens_per_s(self) -> float | None:
        return round(1 / self.alone_s, 1) if self.alone_s else None

    def seconds(self, concurrency: float) -> float:
        return self.alone_s * math.pow(concurrency, self.slowdown)

    def learn(self, token_s: float, concurrency: float, weight: float) -> None:
        if not self.alone_s:
            self.alone_s = token_s / math.pow(concurrency, self.slowdown)
            return
        crowd = math.log(concurrency)
        step = weight * math.log(token_s / self.seconds(concurrency)) / (1 + crowd**2)
        self.alone_s *= math.exp(step)
        self.slowdown = min(max(self.slowdown + step * crowd, 0), 1)


@dataclass
class CardSpeed:
    """Predicts how long a request takes on one card."""

    reading: TokenTime = field(default_factory=TokenTime)
    writing: TokenTime = field(default_factory=TokenTime)
    network_s: float = 0.0
    cache_hit_rate: float = 1.0
    """Of the tokens that we expected in the engine's cache, the share that really was there."""
    answers: int = 0
    _reports_cached_tokens: bool = False

    def seconds(self, prompt: float, cached: float, output: float, concurrency: float) -> float:
        unread = prompt - cached * self.cache_hit_rate + _START_TOKENS
        reading_s = unread * self.reading.seconds(concurrency)
        return self.network_s + reading_s + output * self.writing.seconds(concurrency)

    def learn(
        self, result: Result, waited_s: float, prompt: float, cached: float, concurrency: float
    ) -> None:
        """Learn from one answer. `prompt` and `cached` are our estimates, in tokens."""
        self.answers += 1
        # A card's first answers are often slow, so they are forgotten quickly.
        weight = max(_LEAST_WEIGHT, 2 / (self.answers + 1))
        usage, whole_s = result.usage, result.elapsed_ms / 1000 or waited_s
        self.network_s += weight * (max(waited_s - whole_s, 0) - self.network_s)
        prompt = usage.prompt_tokens or prompt
        self._reports_cached_tokens |= bool(usage.cached_tokens)
        if self._reports_cached_tokens:
            if cached > _START_TOKENS:
                share = min((usage.cached_tokens or 0) / cached, 1)
                self.cache_hit_rate += _LEAST_WEIGHT / 2 * (share - self.cache_hit_rate)
            cached = usage.cached_tokens or 0
        first_s = whole_s if result.first_token_ms is None else result.first_token_ms / 1000
        if result.first_token_ms is None and usage.completion_tokens:
            first_s = whole_s / 10  # a guess, for a box that does not report it
        if (later := usage.completion_tokens - 1) > 0:
            token_s = max(whole_s - first_s, 0.001) / later
            self.writing.learn(token_s, concurrency, weight * min(later / 8, 1))
        unread = max(prompt - cached, 0) + _START_TOKENS
        trust = min(unread / (4 * _START_TOKENS), 1)
        self.reading.learn(max(first_s, 0.001) / unread, concurrency, weight * trust)


@dataclass
class ModelStats:
    """The moving averages of one model's requests, in tokens."""

    tokens_per_estimate: float = 1.2
    """How many real prompt tokens there are for each estimated one."""
    output: float = 128
    prompt: float = 256
    answers: int = 0
    started: int = 0
    """How many of its requests have been given a slot."""

    def learn(self, result: Result, estimate: int) -> None:
        self.answers += 1
        weight = max(0.1, 1 / self.answers)
        self.output += weight * (result.usage.completion_tokens - self.output)
        if tokens := result.usage.prompt_tokens:
            self.prompt += weight * (tokens - self.prompt)
            if estimate > 4 * _START_TOKENS:  # in shorter prompts the template outweighs the text
                ratio = min(max(tokens / estimate, 0.25), 4)
                self.tokens_per_estimate += 0.5 * (ratio - self.tokens_per_estimate)
