"""Other names for models. In a name that the operator sets, `*` stands for any text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


@dataclass(frozen=True)
class Aliases:
    targets: Mapping[str, str] = field(default_factory=dict)
    default: str | None = None
    """For requests that name no model."""

    def exact(self, name: str | None) -> str | None:
        name = name or self.default
        return name and self.targets.get(name, name)

    def by_pattern(self, name: str) -> str | None:
        """The longest pattern wins. It is only for names that no loaded model has."""
        patterns = [other for other in self.targets if "*" in other and matches(other, name)]
        return self.targets[max(patterns, key=len)] if patterns else None
