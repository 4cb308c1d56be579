"""What a box leaves with its neighbours before it sleeps. docs/rest.md has the rules."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from tokenroom_protocol.cards import CardReport, ModelInfo
from tokenroom_protocol.library import MOST_ENTRIES
from tokenroom_protocol.wire import CamelWire, Name, Text

MOST_SLEEPERS = 64
"""How many sleeping boxes one neighbour remembers."""

SleepId = Annotated[Text, Field(pattern="^[0-9a-f]{32}$")]
"""Random, and new for each time that a box falls asleep."""


class Sleeper(CamelWire):
    """A box that sleeps, and what it would serve if it were woken."""

    id: SleepId
    node: Name
    cards: Annotated[list[CardReport], Field(max_length=1024, fail_fast=True)] = []
    loadable: Annotated[list[ModelInfo], Field(max_length=MOST_ENTRIES, fail_fast=True)] = []
    """The library's models that it could load."""
    paused: Annotated[list[CardReport], Field(max_length=1024, fail_fast=True)] = []
    """The cards that would not serve even then. No request wakes the box for them."""


class SleeperAction(StrEnum):
    WAKE = "wake"
    DESCRIBE = "describe"
    FORGET = "forget"
