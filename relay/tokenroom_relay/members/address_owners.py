"""Remembers whose token each address was last used with, so that nobody else takes it over."""

from collections import OrderedDict

SHARED = ""
"""The owner of the addresses that are used with the shared token. Any other is a member's id."""


class AddressOwners:
    def __init__(self, most_per_owner: int) -> None:
        self._most_per_owner = most_per_owner  # so that nobody can push out another's
        self._owners: dict[str, str] = {}
        self._ends: dict[str, OrderedDict[str, float]] = {}
        """By owner and address: when the address becomes free."""

    def owner_of(self, address: str, now: float) -> str | None:
        owner = self._owners.get(address)
        return owner if owner is not None and now < self._ends[owner][address] else None

    def reserve(self, address: str, owner: str, until: float, now: float) -> None:
        if (earlier := self._owners.get(address)) is not None:
            del self._ends[earlier][address]
        ends = self._ends.setdefault(owner, OrderedDict())
        self._owners[address], ends[address] = owner, until
        while ends and (len(ends) > self._most_per_owner or next(iter(ends.values())) <= now):
            del self._owners[ends.popitem(last=False)[0]]
