"""A thinking block's signature. Nothing is signed: it carries thinking that is not displayed."""

import base64

_MARK = "tokenroom."


def signature_for(hidden_thinking: str) -> str:
    return _MARK + base64.b64encode(hidden_thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Nothing, if the block came from another server."""
    if not signature.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_MARK)).decode()
    except ValueError:
        return ""
