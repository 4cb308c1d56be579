"""Resolves aliases: other names that the operator gives to models. `*` stands for any text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


@dataclass(frozen=True)
class Aliases:
    targets: Mapping[str, str] = field(default_factory=dict)
    default: str | None = None
    """The model for requests that name none."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """The model that answers when another cannot. Both have their real names."""
    fallback_after_s: float | None = None
    """How long a stream that has a fallback waits in a queue. None means until its deadline."""

    def exact(self, name: str | None) -> str | None:
        """Return the model for a name, ignoring patterns. A name without an alias is kept."""
        name = name or self.default
        return name and self.targets.get(name, name)

    def by_pattern(self, name: str) -> str | None:
        """Return the model of the longest matching pattern, for a name that no loaded model has."""
        patterns = [other for other in self.targets if "*" in other and matches(other, name)]
        return self.targets[max(patterns, key=len)] if patterns else None
