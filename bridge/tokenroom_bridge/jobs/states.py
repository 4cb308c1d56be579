"""The states of a job, and the one table of the changes between them."""

from enum import StrEnum, auto


class JobState(StrEnum):
    WAITING = auto()
    """It is in its model's queue. On a standby bridge it stays there."""
    ORPHANED = auto()
    """Its client has text that this bridge lacks, so it can only be adopted, never started."""
    RUNNING = auto()
    """A box is working on it."""
    ENDED = auto()
    """It has had its response, from this bridge or from the active one."""


class JobEvent(StrEnum):
    DISPATCH = auto()
    """The placer has chosen a card for it."""
    ADOPT = auto()
    """A box reports that it is running the job for an earlier bridge."""
    REQUEUE = auto()
    """Its card has failed or refused it, its client has other text, or we have become a standby."""
    LACK_CLIENT_TEXT = auto()
    HAVE_CLIENT_TEXT = auto()
    """Its client has no text yet, or has handed it over."""
    END = auto()
    """A result, an error, a cancel or its deadline has come."""


TRANSITIONS = {
    (JobState.WAITING, JobEvent.DISPATCH): JobState.RUNNING,
    (JobState.WAITING, JobEvent.ADOPT): JobState.RUNNING,
    (JobState.WAITING, JobEvent.LACK_CLIENT_TEXT): JobState.ORPHANED,
    (JobState.WAITING, JobEvent.HAVE_CLIENT_TEXT): JobState.WAITING,
    (JobState.WAITING, JobEvent.END): JobState.ENDED,
    (JobState.ORPHANED, JobEvent.ADOPT): JobState.RUNNING,
    (JobState.ORPHANED, JobEvent.LACK_CLIENT_TEXT): JobState.ORPHANED,
    (JobState.ORPHANED, JobEvent.HAVE_CLIENT_TEXT): JobState.WAITING,
    (JobState.ORPHANED, JobEvent.END): JobState.ENDED,
    (JobState.RUNNING, JobEvent.REQUEUE): JobState.WAITING,
    (JobState.RUNNING, JobEvent.END): JobState.ENDED,
}
"""A pair that is missing here is a bug in the bridge, and raises KeyError."""
