"""Says why a tool server is down, in words that quote nothing which the server sent."""

from tokenroom_protocol.limits import Limits


class ServerDownError(Exception):
    """Its message continues a sentence that begins with the server's name."""


def too_large(limits: Limits) -> str:
    return f"sent more than {limits.tool_message_bytes:,} bytes at once (limit tool_message_bytes)"
