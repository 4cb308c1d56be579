"""Puts network and file errors into plain words, for messages to the user."""

import os
import socket
import ssl


def plain_reason(error: BaseException) -> str:
    """Return the cause of an error without its numbers, such as "connection refused"."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, socket.gaierror):
        return "unknown host name"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno).lower()
    return str(error) or type(error).__name__
