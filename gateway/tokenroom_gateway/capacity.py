"""Works out how many HTTP clients a server can take, from its limits and the process's files."""

from typing import NamedTuple

from tokenroom_common.open_files import OTHER_FILES
from tokenroom_protocol.limits import Limits

_MOST_SPARE = 64


class Capacity(NamedTuple):
    requests: int
    """How many requests may run at once."""
    spare: int
    """How many connections may be open beyond that, so that a refusal can be sent."""
    limit: str
    """Names the limit that sets `requests`, for messages."""

    @property
    def connections(self) -> int:
        return self.requests + self.spare


def capacity_of(limits: Limits, most_files: int | None, file_share: float) -> Capacity:
    """Return the capacity of a server whose connections may take this share of the files."""
    wanted, spare = limits.http_connections, _MOST_SPARE
    if most_files is not None:
        files = max(int((most_files - OTHER_FILES) * file_share), 2)
        spare = min(max(files // 8, 1), _MOST_SPARE)
        if files - spare < wanted:
            return Capacity(files - spare, spare, f"`ulimit -n`: {most_files} open files")
    return Capacity(wanted, spare, f"http_connections: {wanted}")
