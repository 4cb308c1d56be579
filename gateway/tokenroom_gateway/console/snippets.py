"""The home page's setup examples: each dialect's base URL and a curl command."""

import json
import shlex
from dataclasses import dataclass

_HELLO = [{"role": "user", "content": "Hello!"}]


@dataclass(frozen=True)
class Snippet:
    dialect: str
    programs: str
    base_url: str
    example: str


def snippets(origin: str, model: str, *, needs_key: bool) -> list[Snippet]:
    def curl(path: str, **fields: object) -> str:
        lines = [f"curl {shlex.quote(origin + path)}"]
        if needs_key:
            lines.append("-H 'Authorization: Bearer YOUR_API_KEY'")  # copy.js fills it in
        members = (json.dumps({k: v})[1:-1] for k, v in {"model": model, **fields}.items())
        body = "{" + ",\n       ".join(members) + "}"
        lines += ["-H 'Content-Type: application/json'", f"-d {shlex.quote(body)}"]
        return " \\\n  ".join(lines)

    return [
        Snippet(
            "OpenAI",
            "For Open WebUI, Continue, OpenHands and any OpenAI-compatible program.",
            f"{origin}/v1",
            curl("/v1/chat/completions", messages=_HELLO),
        ),
        Snippet(
            "Responses",
            "For Codex, and other programs that use OpenAI's Responses API.",
            f"{origin}/v1",
            curl("/v1/responses", input="Hello!"),
        ),
        Snippet(
            "Anthropic",
            "For Claude Code and Anthropic's SDKs.",
            origin,
            curl("/v1/messages", max_tokens=256, messages=_HELLO),
        ),
        Snippet(
            "Ollama",
            "For Home Assistant, and whatever else expects an Ollama server.",
            origin,
            curl("/api/chat", messages=_HELLO, stream=False),
        ),
    ]
