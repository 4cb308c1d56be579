"""Words the error for a request that no route takes."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match

from tokenroom_protocol.text import shorten

_BASE_URLS = (
    "Check the base URL: it ends in /v1 for OpenAI's clients, and has no path for Anthropic's and "
    "Ollama's."
)
_BASES = ("/v1", "/api")
# What people put at the end of a base URL.
_BASE_WORDS = {"v1", "api", "openai", "anthropic", "ollama"}
_MOST_SEGMENTS = 8


def explain(method: str, path: str, routes: Sequence[BaseRoute]) -> str:
    """Return the message for a 404. It blames the base URL only if another would have worked."""
    asked = f"{method} {shorten(path)}"
    if path.rstrip("/") in _BASES:
        return f"{asked} is only the start of the API's routes. The page at / has examples."
    if (meant := _route_meant(path, routes)) and meant != path:
        return f"There is no route {asked}, but there is {shorten(meant)}. {_BASE_URLS}"
    return f"{asked} is not served by tokenroom. Its routes are listed in docs/http.md."


def _route_meant(path: str, routes: Sequence[BaseRoute]) -> str | None:
    """Return the path that a client with the right base URL would have asked for."""

    def is_served(candidate: str) -> bool:
        scope = {"type": "http", "method": "GET", "path": candidate}
        return any(route.matches(scope)[0] is not Match.NONE for route in routes)

    segments = [segment for segment in path.split("/") if segment]
    for cut in range(min(len(segments), _MOST_SEGMENTS)):
        base, rest = segments[:cut], "/" + "/".join(segments[cut:])
        # Some people enter a whole route as the base URL.
        is_base = _BASE_WORDS.issuperset(base) or is_served("/" + "/".join(base))
        if is_base or rest.startswith(("/v1/", "/api/")):
            for candidate in (rest, "/v1" + rest, "/api" + rest):
                # /v1/chat is a route that we lack, and not Ollama's /api/chat.
                is_same_api = candidate == rest or not base or candidate.startswith("/v1")
                if is_same_api and is_served(candidate):
                    return candidate
    return None
