"""Carries hidden thinking through a client in a block's `signature`. Nothing is really signed."""

import base64

_MARK = "tokenroom."


def signature_for(hidden_thinking: str) -> str:
    return _MARK + base64.b64encode(hidden_thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Return the thinking in a signature, which is empty if another server made it."""
    if not signature.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_MARK)).decode()
    except ValueError:
        return ""
