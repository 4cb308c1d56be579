"""The backend as one caller sees it: through the aliases, and within what its key allows."""

import asyncio
import hashlib
import itertools
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from tokenroom_common.aliases import matches
from tokenroom_common.request_log import RequestLog
from tokenroom_gateway.bodies import BodyReader
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.keys import ApiKey
from tokenroom_gateway.model_resolver import ModelResolver
from tokenroom_gateway.monitoring.counters import RequestCounters
from tokenroom_protocol import errors, frames
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import OverloadedError, RequestCancelledError, TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work
from tokenroom_protocol.work.kinds import WorkKind, kind_of

_TELLING_HEADERS = (b"authorization", b"x-api-key", b"user-agent", b"x-openwebui-user-id")
_SALT = secrets.token_bytes(16)


@dataclass
class Desk:
    """What all of an app's callers share."""

    backend: Backend
    catalogue: ModelResolver
    bodies: BodyReader
    limits: Limits
    meter: RequestCounters | None = None
    running: Counter[str] = field(default_factory=Counter)
    """Requests by key name."""

    def __post_init__(self) -> None:
        self.log = RequestLog("http", self.limits)
        self.request_ids: Iterator[str] = map(
            f"{frames.new_id('h')}-{{}}".format, itertools.count()
        )


class Caller:
    def __init__(self, request: Request, *, latest: bool) -> None:
        self._scope = request.scope
        self._desk = _desk(request)
        self._key: ApiKey | None = request.scope["api_key"]
        self._marks = {"requester": _requester(request), "trace_id": request_id_of(request)}
        self._latest = latest

    async def models(self) -> list[ModelInfo]:
        """The loaded models, and then their aliases."""
        catalogue = self._desk.catalogue
        loaded = {model.model: model for model in await catalogue.models()}
        targets = {name: name for name in loaded} | dict(catalogue.aliases.targets)
        return [
            loaded[target].model_copy(update={"model": name})
            for name, target in targets.items()
            if target in loaded and (name in loaded or "*" not in name)
            if self._may_use(name, target)
        ]

    async def describe(self, name: str) -> ModelInfo:
        loaded = {model.model: model for model in await self._desk.catalogue.models()}
        if (target := await self._resolve(name)) not in loaded:
            raise errors.model_unavailable(target, filter(self._may_use, loaded))
        return loaded[target].model_copy(update={"model": name})

    async def run(self, request: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
        if not kind_of(request).takes_slot:  # so it is neither metered nor held to a key's limit
            return await self._desk.backend.run(await self._named(request))
        desk, name = self._desk, self._key.name if self._key else None
        self._scope["counted"] = True
        try:
            self._take_turn()
            try:
                request = await self._named(request)
                result = await desk.backend.run(request, on_delta)
            finally:
                if name:
                    desk.running[name] -= 1
        except TokenroomError as error:
            self._note_failure(name, request.model, error.code)
            raise
        except asyncio.CancelledError:
            self._note_failure(name, request.model, RequestCancelledError.code)
            raise
        if desk.meter:
            desk.meter.answered(name, result)
        if desk.log.verbose:
            fields = {"model": result.model, "node": result.node, "ms": result.elapsed_ms}
            desk.log.ended(self._marks["trace_id"], "ok", key=name, **fields)
        return result

    def _note_failure(self, key_name: str | None, model: str | None, code: str) -> None:
        desk, model = self._desk, model or ""
        desk.log.ended(self._marks["trace_id"], code, key=key_name, model=model or None)
        if desk.meter:
            if desk.catalogue.has_listed(model):
                desk.meter.learn([model])
            desk.meter.failed(key_name, model, code)

    async def _named(self, request: Work[AnyResult]) -> Work[AnyResult]:
        name = request.model or await self._default(kind_of(request))
        model = name and await self._resolve(name)
        return request.model_copy(update={"model": model, **self._marks})

    async def _default(self, kind: WorkKind) -> str | None:
        """None leaves it to the backend, which knows best what is loaded."""
        catalogue = self._desk.catalogue
        default = None if kind.capability else catalogue.aliases.default
        if default and self._may_use(default, catalogue.aliases.exact(default) or default):
            return default
        if self._key is None or not self._key.models:
            return None
        allowed = [model for model in await catalogue.models() if self._may_use(model.model)]
        names = kind.likely_models({model.model: model.capabilities for model in allowed})
        if len(names) > 1:
            raise errors.model_required(names)
        return names[0] if names else self._key.models[0]

    async def _resolve(self, name: str) -> str:
        target = await self._desk.catalogue.resolve(name, latest=self._latest)
        if self._key is not None and not self._may_use(name, target):
            allowed = shorten(", ".join(self._key.models), 1000)
            message = f"The key {self._key.name!r} may not use {shorten(name)!r}, only: {allowed}."
            raise HttpError(403, "forbidden", message)
        return target

    def _may_use(self, name: str, target: str | None = None) -> bool:
        """A key's pattern must not reach, through an alias, a model that it does not match."""
        if self._key is None or not self._key.models:
            return True
        allowed = self._key.models
        is_alias = "*" not in name and name in self._desk.catalogue.aliases.targets
        if is_alias and name in allowed:
            return True
        return any(matches(pattern, target or name) for pattern in allowed)

    def _take_turn(self) -> None:
        key, running = self._key, self._desk.running
        if key is None:
            return
        if key.concurrency is not None and running[key.name] >= key.concurrency:
            raise OverloadedError(
                f"The key {key.name!r} already has its {key.concurrency} requests running. "
                "Retry when one has ended."
            )
        running[key.name] += 1


def backend_of(request: Request, *, latest: bool = False) -> Caller:
    """With `latest`, a model's name may have or lack Ollama's `:latest`."""
    return Caller(request, latest=latest)


def request_id_of(request: Request) -> str:
    """The one that the bridge and the box know it by, too."""
    scope = request.scope
    if "request_id" not in scope:
        scope["request_id"] = next(_desk(request).request_ids)
    return str(scope["request_id"])


def with_request_id(request: Request, response: Response) -> Response:
    response.raw_headers.append((b"x-request-id", request_id_of(request).encode()))
    return response


def refused(request: Request, error: TokenroomError, response: Response) -> Response:
    """Logs and counts a refusal, unless a Caller has."""
    desk = _desk(request)
    if "counted" not in request.scope:
        desk.log.ended(request_id_of(request), error.code, status=response.status_code)
        if desk.meter:
            desk.meter.refusals[response.status_code] += 1
    return with_request_id(request, response)


def _requester(request: Request) -> str:
    """Tells apart the programs behind this server, so that they take turns, and names none."""
    signs = [value for name, value in request.scope["headers"] if name in _TELLING_HEADERS]
    host = (request.scope.get("client") or ("",))[0]
    return hashlib.blake2s(
        b"\n".join([host.encode(), *signs]), key=_SALT, digest_size=6
    ).hexdigest()


def limited_key(request: Request) -> str | None:
    """The name of the caller's key, if that may use only some models."""
    key: ApiKey | None = request.scope["api_key"]
    return key.name if key and key.models else None


def refuse_limited_key(request: Request, action: str) -> None:
    if name := limited_key(request):
        message = f"The key {name!r} is limited to some models, so it may not {action}."
        raise HttpError(403, "forbidden", message)


async def body_of(request: Request) -> dict[str, Any]:
    return await _desk(request).bodies.json_object(request)


def limits_of(request: Request) -> Limits:
    return _desk(request).limits


def _desk(request: Request) -> Desk:
    desk: Desk = request.scope["desk"]
    return desk
