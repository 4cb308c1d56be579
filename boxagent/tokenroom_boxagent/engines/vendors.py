"""The table of vendors whose hosted models can be attached. Requests to them leave the house."""

from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from tokenroom_boxagent.engines import thinking
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS, NEWER_LIMIT_NAME, EngineKind


@dataclass(frozen=True)
class Vendor:
    key: str
    title: str
    url: str
    key_variable: str
    """Where the vendor's own tools look for the key."""
    api: EngineKind


_GENERIC = ENGINE_KINDS["openai"]
_VENDORS = (
    Vendor(
        "openai",
        "OpenAI",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        replace(_GENERIC, chat_renames=NEWER_LIMIT_NAME),
    ),
    Vendor(
        "anthropic",
        "Anthropic",
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        replace(_GENERIC, set_thinking=thinking.by_budget, features=frozenset()),
    ),
    Vendor(
        "gemini",
        "Gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        replace(_GENERIC, features=frozenset({"logprobs"})),
    ),
    Vendor(
        "openrouter", "OpenRouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", _GENERIC
    ),
)
VENDORS = {vendor.key: vendor for vendor in _VENDORS}


def vendor_at(url: str) -> Vendor | None:
    host = (urlsplit(url).hostname or "").removesuffix(".")
    return next((v for v in VENDORS.values() if urlsplit(v.url).hostname == host), None)
