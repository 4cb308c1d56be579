"""Tells how many files a process may open. Each network connection takes one."""

import sys

OTHER_FILES = 128
"""Kept free of requests' connections: for links, logs, stored files and the engines' pipes."""


def open_file_limit() -> int | None:
    """Return how many files this process may have open, or None if there is no limit."""
    if sys.platform == "win32":
        return None
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft
