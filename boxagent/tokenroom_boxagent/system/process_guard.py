"""Starts a program so that neither it nor its children can outlive the agent."""

from collections.abc import Sequence

# The shell leaves a watcher behind and becomes the engine. The watcher reads a pipe from the
# agent; however the agent ends, the pipe closes and the watcher kills the whole group.
WATCHER = "read _; kill -s KILL 0"
_GUARD = f"""
exec 3<&0 </dev/null
/bin/sh -c 'trap "" TERM; {WATCHER}' <&3 >/dev/null 2>&1 &
exec "$@" 3<&-
"""


def guarded(command: Sequence[str]) -> list[str]:
    """Wrap a command in the guard. Run it in a new session, with an open pipe as its input."""
    return ["/bin/sh", "-c", _GUARD, "tokenroom-engine", *command]
