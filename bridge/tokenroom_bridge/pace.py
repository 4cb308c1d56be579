"""What the bridge learns from answers: each card's speed, and each model's usual request."""

import math
from dataclasses import dataclass, field

from tokenroom_protocol.answer import Result

# Starting on a prompt takes about as long as reading this many tokens.
_START_TOKENS = 64
_LEAST_WEIGHT = 0.25


@dataclass
class Rate:
    """Seconds per token, as `alone * sharing ** crowding`, fitted to the latest answers."""

    alone_s: float = 0.0
    """0 until it has been measured."""
    crowding: float = 0.5
    """0 if requests do not slow each other down, and 1 if they take turns."""

    def seconds(self, sharing: float) -> float:
        return self.alone_s * math.pow(sharing, self.crowding)

    def learn(self, token_s: float, sharing: float, weight: float) -> None:
        if not self.alone_s:
            self.alone_s = token_s / math.pow(sharing, self.crowding)
            return
        crowd = math.log(sharing)
        step = weight * math.log(token_s / self.seconds(sharing)) / (1 + crowd**2)
        self.alone_s *= math.exp(step)
        self.crowding = min(max(self.crowding + step * crowd, 0), 1)


@dataclass
class Pace:
    reading: Rate = field(default_factory=Rate)
    writing: Rate = field(default_factory=Rate)
    travel_s: float = 0.0
    recall: float = 1.0
    """The share of the tokens that we took for cached which the engine really had."""
    answers: int = 0
    _tells_cache: bool = False

    def seconds(self, prompt: float, cached: float, output: float, sharing: float) -> float:
        unread = prompt - cached * self.recall + _START_TOKENS
        reading_s = unread * self.reading.seconds(sharing)
        return self.travel_s + reading_s + output * self.writing.seconds(sharing)

    def learn(
        self, result: Result, seen_s: float, prompt: float, cached: float, sharing: float
    ) -> None:
        """`prompt` and `cached` are our own guesses, for engines that give no counts."""
        self.answers += 1
        # A card's first answers are often slow, so they are forgotten quickly.
        weight = max(_LEAST_WEIGHT, 2 / (self.answers + 1))
        usage, whole_s = result.usage, result.elapsed_ms / 1000 or seen_s
        self.travel_s += weight * (max(seen_s - whole_s, 0) - self.travel_s)
        prompt = usage.prompt_tokens or prompt
        self._tells_cache = self._tells_cache or bool(usage.cached_tokens)
        if self._tells_cache:
            if cached > _START_TOKENS:
                share = min((usage.cached_tokens or 0) / cached, 1)
                self.recall += _LEAST_WEIGHT / 2 * (share - self.recall)
            cached = usage.cached_tokens or 0
        first_s = whole_s if result.first_token_ms is None else result.first_token_ms / 1000
        if result.first_token_ms is None and usage.completion_tokens:
            first_s = whole_s / 10  # a box that does not say
        if (later := usage.completion_tokens - 1) > 0:
            token_s = max(whole_s - first_s, 0.001) / later
            self.writing.learn(token_s, sharing, weight * min(later / 8, 1))
        unread = max(prompt - cached, 0) + _START_TOKENS
        trust = min(unread / (4 * _START_TOKENS), 1)
        self.reading.learn(max(first_s, 0.001) / unread, sharing, weight * trust)


@dataclass
class Habits:
    """Of one model's requests."""

    tokens_per_guess: float = 1.2
    """Real prompt tokens per estimated one."""
    output: float = 128
    prompt: float = 256
    answers: int = 0
    turns: int = 0
    """How many have been given a slot."""

    def learn(self, result: Result, guess: int) -> None:
        self.answers += 1
        weight = max(0.1, 1 / self.answers)
        self.output += weight * (result.usage.completion_tokens - self.output)
        if tokens := result.usage.prompt_tokens:
            self.prompt += weight * (tokens - self.prompt)
            if guess > 4 * _START_TOKENS:  # in shorter ones the template outweighs the text
                ratio = min(max(tokens / guess, 0.25), 4)
                self.tokens_per_guess += 0.5 * (ratio - self.tokens_per_guess)
