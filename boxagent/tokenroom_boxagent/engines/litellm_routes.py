"""Reads LiteLLM's /v1/model/info to learn which routes an LM Studio serves. It does no I/O.

A route is a model name that LiteLLM offers. Each route has one or more deployments, which are the
servers that LiteLLM sends its requests to.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from tokenroom_boxagent.engines.base import Location
from tokenroom_boxagent.engines.endpoint import address_of
from tokenroom_boxagent.output.json_path import text
from tokenroom_common.hostnames import host_and_port, is_loopback
from tokenroom_protocol.text import shorten

# Besides loopback, these hosts in an `api_base` mean the machine that LiteLLM runs on.
_OWN_MACHINE = ("0.0.0.0", "host.docker.internal", "host.containers.internal")

_WILDCARD = "It is a wildcard route. To pin a model, give it a route of its own in LiteLLM."
_SEVERAL = (
    "LiteLLM spreads it over several deployments. To pin one, give it a route of its own there."
)
_NO_ADDRESS = (
    "LiteLLM does not say which LM Studio serves it. To pin it, give the route an `api_base` "
    "such as http://127.0.0.1:1234/v1."
)
_NOT_NAMED = (
    "LiteLLM sends it to the LM Studio at {address}, which this box's settings do not name. "
    "To pin it, add the option lmstudio={url} to LiteLLM's --engine."
)


@dataclass
class StudioRoutes:
    """The routes that are marked as LM Studio's."""

    locations: dict[str, Location] = field(default_factory=dict)
    """Those that can be pinned, each with its model on one of the named LM Studios."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why each of the others cannot be pinned, and how to change that."""


class _CannotPinError(Exception):
    pass


def read_routes(deployments: list[Any], litellm_host: str, named: Collection[str]) -> StudioRoutes:
    """Sort the marked routes. `named` are the addresses of the LM Studios that may be called."""
    by_route: dict[str, list[Any]] = defaultdict(list)
    for deployment in deployments:
        by_route[text(deployment, "model_name")].append(deployment)
    routes = StudioRoutes()
    for route, group in by_route.items():
        if route and any(map(_is_marked, group)):
            try:
                routes.locations[route] = _locate(route, group, litellm_host, named)
            except _CannotPinError as error:
                routes.obstacles[route] = str(error)
    return routes


def _is_marked(deployment: Any) -> bool:
    return text(deployment, "model_info", "runtime") == "lm-studio"


def _locate(route: str, group: list[Any], litellm_host: str, named: Collection[str]) -> Location:
    if "*" in route:
        raise _CannotPinError(_WILDCARD)
    if not all(map(_is_marked, group)):
        raise _CannotPinError(_SEVERAL)
    urls = [_studio_url(deployment, litellm_host) for deployment in group]
    location, *others = set(map(Location, map(address_of, urls), map(_studio_model, group)))
    if others:  # LiteLLM chooses among them, so one loaded model would not be enough
        raise _CannotPinError(_SEVERAL)
    if location.address not in named:
        address, url = shorten(location.address), shorten(urls[0])
        raise _CannotPinError(_NOT_NAMED.format(address=address, url=url))
    return location


def _studio_url(deployment: Any, litellm_host: str) -> str:
    """Return `api_base` as this box would spell it. LiteLLM shows passwords in it: drop them."""
    try:
        parts = urlsplit(text(deployment, "litellm_params", "api_base").strip())
        host, port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise _CannotPinError(_NO_ADDRESS) from None
    if not host or parts.scheme not in ("http", "https"):
        raise _CannotPinError(_NO_ADDRESS)
    if is_loopback(host) or host in _OWN_MACHINE:
        host = litellm_host
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{host_and_port(host, port)}{path}"


def _studio_model(deployment: Any) -> str:
    """Return the name that LiteLLM sends on: `qwen/qwen3-8b` for `lm_studio/qwen/qwen3-8b`."""
    name = text(deployment, "litellm_params", "model")
    if provider := text(deployment, "litellm_params", "custom_llm_provider"):
        return name.removeprefix(f"{provider}/")
    return name.partition("/")[2] or name
