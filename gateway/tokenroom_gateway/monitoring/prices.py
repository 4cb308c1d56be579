"""The prices of a million tokens at a cloud vendor, from which the savings are estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenroom_common.aliases import matches


@dataclass(frozen=True)
class Price:
    input: float
    output: float
    assumed: bool = False

    def cost(self, prompt_tokens: int, completion_tokens: int) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6


# Round figures that stand in until the operator sets some. They are no vendor's.
ASSUMED = Price(0.5, 1.5, assumed=True)


@dataclass(frozen=True)
class Prices:
    by_name: Mapping[str, Price] = field(default_factory=dict)
    """The prices by model name or pattern."""
    currency: str = "USD"

    def of(self, model: str) -> Price:
        """Return the model's own price, or else that of the longest pattern that matches it."""
        if model in self.by_name:
            return self.by_name[model]
        patterns = [pattern for pattern in self.by_name if matches(pattern, model)]
        return self.by_name[max(patterns, key=len)] if patterns else ASSUMED
