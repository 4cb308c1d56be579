"""Lets one command or one library step at a time change what is on a card."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from tokenroom_boxagent.builds.update import BusyError
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.system.threads import Progress


class Claims:
    """A command is refused while another has its card, but it only waits for the library."""

    def __init__(self, box: Box) -> None:
        self.by_commands: set[str] = set()
        self._by_library: set[str] = set()
        self._counts = Counter[str]()
        self._box = box

    def is_claimed(self, keys: Collection[str]) -> bool:
        return any(key in self.by_commands or key in self._by_library for key in keys)

    def count(self, keys: Iterable[str]) -> int:
        """Return how often these cards have been claimed, which shows a change in between."""
        return sum(self._counts[key] for key in keys)

    @contextlib.contextmanager
    def for_command(self, keys: Iterable[str], what: str = "that card") -> Iterator[None]:
        """Reserve cards, or raise BusyError. Call `wait_for_library` before changing them."""
        wanted = set(keys)
        if self.by_commands & wanted:
            raise BusyError(what)
        self.by_commands |= wanted
        self._counts.update(wanted)
        try:
            yield
        finally:
            self.by_commands -= wanted

    async def wait_for_library(self, keys: Collection[str], progress: Progress) -> None:
        """Wait until the library's steps on these cards have ended. No new one begins."""
        if not self._by_library.isdisjoint(keys):
            progress("Waiting for a library model to load or unload", 0, 0)
            await self._box.until(lambda: self._by_library.isdisjoint(keys))

    def take_for_library(self, keys: Collection[str]) -> None:
        assert not self.is_claimed(keys)
        self._by_library.update(keys)
        self._counts.update(keys)

    def release_from_library(self, keys: Collection[str]) -> None:
        self._by_library.difference_update(keys)
        self._box.announce_change()
