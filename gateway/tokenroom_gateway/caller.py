"""Runs work for an HTTP request's sender: resolves aliases, enforces its key, records usage."""

import asyncio
import contextlib
import hashlib
import itertools
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request

from tokenroom._fallback_watch import FallbackWatch
from tokenroom._fallbacks import Step, first_answer, may_fall_back
from tokenroom._room_backend import RoomBackend
from tokenroom_common.aliases import Aliases, matches
from tokenroom_common.fallbacks import chain_of
from tokenroom_common.request_log import RequestLog
from tokenroom_gateway import replayed_images
from tokenroom_gateway.agents.agent import Agent, Agents
from tokenroom_gateway.bodies import BodyReader
from tokenroom_gateway.http_errors import HttpError, status_of
from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.keys import ApiKey
from tokenroom_gateway.left_out import LeftOut
from tokenroom_gateway.model_resolver import ModelResolver
from tokenroom_gateway.monitoring.counters import RequestCounters
from tokenroom_gateway.response_store import Owner, ResponseStore
from tokenroom_protocol import errors, features, frames
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.item_counts import check_item_counts
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import AnyResult, Delta, OnDelta, Work
from tokenroom_protocol.work.kinds import WorkKind, kind_of, kinds_for

T = TypeVar("T")

_IDENTIFYING_HEADERS = (b"authorization", b"x-api-key", b"user-agent", b"x-openwebui-user-id")
_SALT = secrets.token_bytes(16)


class AppState:
    """What all requests of one app share."""

    def __init__(
        self,
        backend: Backend,
        aliases: Aliases,
        limits: Limits,
        counters: RequestCounters | None,
        agents: Agents,
    ) -> None:
        self.agents = agents
        self.backend = backend
        self.aliases = aliases
        self.limits = limits
        self.counters = counters
        self.resolver = ModelResolver(backend, aliases, limits, agents.by_name.keys())
        self.watch: FallbackWatch | None = None
        if aliases.fallbacks and isinstance(backend, RoomBackend):
            self.watch = FallbackWatch(backend, limits, aliases.fallback_after_s)
        self.bodies = BodyReader(limits)
        self.responses = ResponseStore(limits)
        self.log = RequestLog("http", limits)
        self.running_by_key = Counter[str | None]()
        prefix = frames.new_id("h")
        self.request_ids = (f"{prefix}-{number}" for number in itertools.count())


class Caller:
    """The backend as the sender of one HTTP request may use it."""

    def __init__(self, app: AppState, request: Request) -> None:
        self.app = app
        self.request_id = next(app.request_ids)
        """The bridge and the box log the request under this id too."""
        self.response_headers = {"x-request-id": self.request_id}
        self.left_out = LeftOut(self.response_headers)
        self.key: ApiKey | None = None
        """None for WRAPPER_API_KEY and the operator, and where no key is needed."""
        self.latest_tag_optional = False
        """Whether a model's name may have or lack Ollama's `:latest`."""
        self.may_fall_back = False
        """Whether another model may answer than the one that the request names."""
        self.must_not_retry = False
        """Whether an agent has run a tool, which a retry of the request would run again."""
        self.requester = _requester_of(request)
        self._acts_for_agent = False
        self._shown_name: str | None = None
        self._is_counted = False
        self._runs = itertools.count()

    @property
    def owner(self) -> Owner:
        """Whose stored responses the caller has. A new key of an old name does not inherit them."""
        return self.key.sha256 if self.key else None

    @property
    def limited_key(self) -> str | None:
        """The name of the caller's key, if that may use only some models."""
        return self.key.name if self.key and self.key.models else None

    def refuse_limited_key(self, action: str) -> None:
        if name := self.limited_key:
            message = f"The key {name!r} is limited to some models, so it may not {action}."
            raise errors.ForbiddenError(message)

    async def models(self) -> list[ModelInfo]:
        """Return the models that the caller may use, then the agents, and then the aliases."""
        loaded = await self._models_and_agents()
        targets = {name: name for name in loaded} | dict(self.app.aliases.targets)
        return [
            loaded[target].model_copy(update={"model": name})
            for name, target in targets.items()
            if target in loaded and (name in loaded or "*" not in name)
            if self.may_use(name, target)
        ]

    async def describe(self, name: str) -> ModelInfo:
        """Return the model that a name means, under that name."""
        loaded = await self._models_and_agents()
        if (target := await self._allowed_target(name)) not in loaded:
            raise errors.model_unavailable(target, filter(self.may_use, loaded))
        return loaded[target].model_copy(update={"model": name})

    async def _models_and_agents(self) -> dict[str, ModelInfo]:
        models = await self._answerable_models()
        return models | self.app.agents.describe(models, self.app.aliases)

    async def _answerable_models(self) -> dict[str, ModelInfo]:
        """Return the backend's models, and each absent one as the fallback that would answer."""
        loaded = await self.app.resolver.list_models()
        stand_ins = {}
        for model in (n for n in self.app.aliases.fallbacks if n not in loaded or loaded[n].rest):
            listed = (loaded[name] for name in self._chain_of(model) if name in loaded)
            if info := next(filter(_can_stand_in, listed), None):
                stand_ins[model] = info.model_copy(update={"model": model, "state": None})
        return loaded | stand_ins

    async def run(self, work: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
        """Run work on its model, or on a fallback."""
        if not self.app.aliases.fallbacks:
            return await self.run_step(work, None, on_delta)
        return await self.on_one_model([work], partial(self.run_step, work), on_delta)

    async def on_one_model(
        self,
        works: Sequence[Work[Any]],
        attempt: Callable[[Step | None, OnDelta | None], Awaitable[T]],
        on_delta: OnDelta | None,
    ) -> T:
        """Let `attempt` run all parts of an answer on their model, or all of them on a fallback."""
        if len(chain := await self._chain_for(works)) < 2:
            return await attempt(None, on_delta)
        self.may_fall_back = True
        try:
            return await first_answer(chain, attempt, on_delta, self.app.watch)
        except (TokenroomError, asyncio.CancelledError) as error:
            if kind_of(works[0]).takes_slot:  # once, however many models were tried
                self._count_failure(self.key.name if self.key else None, chain[0], _code_of(error))
            raise

    async def _chain_for(self, works: Sequence[Work[Any]]) -> list[str]:
        if self.app.aliases.fallbacks and all(map(may_fall_back, works)):
            with contextlib.suppress(TokenroomError):  # `_run` meets it again, and counts it
                if name := works[0].model or await self._default_model(kind_of(works[0])):
                    return self._chain_of(await self.resolve(name))
        return []

    def _chain_of(self, model: str) -> list[str]:
        """Return a model, and those of its fallbacks that the key allows under any name."""
        aliases = self.app.aliases
        allowed = {m for name, m in aliases.targets.items() if self.may_use(name, m)}
        _, *fallbacks = chain_of(model, aliases.fallbacks)
        return [model, *(name for name in fallbacks if name in allowed or self.may_use(name))]

    async def run_step(
        self, work: Work[AnyResult], step: Step | None, on_delta: OnDelta | None
    ) -> AnyResult:
        """Run work within the key's limits, and log and count it. A `step` replaces its model."""
        shown_name = None if step and step.fallback_for else self._shown_name
        if shown_name and on_delta:
            on_delta = partial(_pass_on_as, shown_name, on_delta)
        try:
            result = await self._run(work, step, on_delta)
            if shown_name:
                return result.model_copy(update={"model": shown_name})
            return step.mark(result) if step else result
        except errors.BadRequestError as error:
            if features.lacking(error):
                raise await self._with_alternatives(error) from None
            raise
        except errors.ModelUnavailableError as error:
            if self.limited_key:  # the bridge names all of the room's models
                raise error.naming_only(self.may_use) from None
            raise

    async def _with_alternatives(self, error: TokenroomError) -> TokenroomError:
        try:
            loaded = await self.app.resolver.list_models()
        except TokenroomError:
            return error
        return features.with_alternatives(error, (loaded[n] for n in loaded if self.may_use(n)))

    async def _run(
        self, work: Work[AnyResult], step: Step | None, on_delta: OnDelta | None
    ) -> AnyResult:
        app, key_name = self.app, self.key.name if self.key else None
        if not kind_of(work).takes_slot:  # such work is not counted or limited by key
            return await self._send(await self._prepare(work, step), None)
        self._is_counted = True
        counts_for_key = not self._acts_for_agent  # an agent's run counts once for all its turns
        app.running_by_key[key_name] += counts_for_key
        try:
            if counts_for_key:
                self._check_concurrency()
            work = await self._prepare(work, step)
            result = await self._send(work, on_delta)
        except (TokenroomError, asyncio.CancelledError) as error:
            app.log.ended(self.request_id, _code_of(error), key=key_name, model=work.model or None)
            if step is None:
                self._count_failure(key_name, work.model or "", _code_of(error))
            raise
        finally:
            app.running_by_key[key_name] -= counts_for_key
        if app.counters:
            app.counters.answered(key_name, result)
        if app.log.verbose:
            fields = {"model": result.model, "node": result.node, "ms": result.elapsed_ms}
            app.log.ended(self.request_id, "ok", key=key_name, **fields)
        return result

    @contextlib.contextmanager
    def acting_for_agent(self, shown_name: str | None) -> Iterator[None]:
        """Count an agent's run as one request of the key, and let it use the agent's model.

        Answers name `shown_name` as their model, unless a fallback has written them.
        """
        key_name = self.key.name if self.key else None
        self.app.running_by_key[key_name] += 1
        self._acts_for_agent, self._shown_name = True, shown_name
        try:
            self._check_concurrency()
            yield
        finally:
            self._acts_for_agent = False
            self.app.running_by_key[key_name] -= 1

    def _send(self, work: Work[AnyResult], on_delta: OnDelta | None) -> Awaitable[AnyResult]:
        app = self.app
        if self.left_out.may_drop_images and replayed_images.has_images(work):
            return replayed_images.run(app.backend, app.resolver, work, on_delta, self.left_out)
        return app.backend.run(work, on_delta)

    def record_refusal(self, error: TokenroomError) -> None:
        """Log and count a refused request, unless `run` has already done so."""
        if not self._is_counted:
            self.app.log.ended(self.request_id, error.code, status=status_of(error))
            if self.app.counters:
                self.app.counters.refusals[status_of(error)] += 1

    def _count_failure(self, key_name: str | None, model: str, code: str) -> None:
        if counters := self.app.counters:
            if self.app.resolver.has_listed(model):
                counters.add_models([model])
            counters.failed(key_name, model, code)

    def _check_concurrency(self) -> None:
        key = self.key
        if key and key.concurrency and self.app.running_by_key[key.name] > key.concurrency:
            # Not an OverloadedError: no model is overloaded, so no fallback would help.
            raise HttpError(
                429,
                errors.OverloadedError.code,
                f"The key {key.name!r} already has its {key.concurrency} requests running. "
                "Retry when one has ended.",
            )

    async def _prepare(self, work: Work[AnyResult], step: Step | None) -> Work[AnyResult]:
        """Return the work with its model's real name, its requester and its id for the logs."""
        if step:
            model: str | None = step.model
        else:
            name = work.model or await self._default_model(kind_of(work))
            model = name and await self.resolve(name)
        trace_id = f"{self.request_id}#{run}" if (run := next(self._runs)) else self.request_id
        sender = {"requester": self.requester, "trace_id": trace_id}
        return work.model_copy(update={"model": model, **sender})

    async def _default_model(self, kind: WorkKind) -> str | None:
        """Choose the model for work that names none. None leaves the choice to the backend."""
        if self._acts_for_agent:
            return None
        default = None if kind.capability else self.app.aliases.default
        if default and self.may_use(default, self.app.aliases.exact(default)):
            return default
        if self.key is None or not self.key.models:
            return None
        loaded = await self.app.resolver.list_models()
        names = kind.likely_models({n: loaded[n].capabilities for n in loaded if self.may_use(n)})
        hosted = [name for name in names if any(card.hosted for card in loaded[name].cards)]
        # The key's other models may only be away, and that must not send a prompt to a vendor.
        if hosted and not set(self.key.models) <= set(hosted):
            names = [name for name in names if name not in hosted]
            if not names:
                raise errors.hosted_model_required(hosted)
        if len(names) > 1:
            raise errors.model_required(names)
        return names[0] if names else self.key.models[0]

    async def name_meant_by(self, work: Work[Any]) -> str | None:
        """Return the model or the agent that work is for, if the caller may use it."""
        name = work.model or await self._default_model(kind_of(work))
        return name and await self._allowed_target(name)

    async def model_of(self, agent: Agent) -> str | None:
        """Return the model that an agent runs on. None leaves the choice to the backend."""
        name = self.app.agents.model_name(agent, self.app.aliases)
        return name and await self.app.resolver.resolve(name, self.latest_tag_optional)

    async def resolve(self, name: str) -> str:
        """Return the model that a name means, if the caller may use it. For an agent, its model."""
        if self._acts_for_agent:
            return name  # `name_meant_by` has checked the key, and the name is the model's own
        target = await self._allowed_target(name)
        agent = self.app.agents.by_name.get(target)
        return (agent and await self.model_of(agent)) or target

    async def _allowed_target(self, name: str) -> str:
        target = await self.app.resolver.resolve(name, self.latest_tag_optional)
        if self.key is not None and not self.may_use(name, target):
            allowed = shorten(", ".join(self.key.models), 1000)
            message = f"The key {self.key.name!r} may not use {shorten(name)!r}, only: {allowed}."
            raise errors.ForbiddenError(message)
        return target

    def may_use(self, name: str, target: str | None = None) -> bool:
        """Return whether the key allows a name, which may be an alias for `target`."""
        if self.key is None or not self.key.models:
            return True
        if name in self.key.models and name in self.app.aliases.targets and "*" not in name:
            return True
        # A key's pattern must not reach, through an alias, a model that it does not match.
        return any(matches(pattern, target or name) for pattern in self.key.models)


def _pass_on_as(model: str, on_delta: OnDelta, delta: Delta) -> None:
    on_delta(replace(delta, model=model) if delta.model else delta)


def _can_stand_in(model: ModelInfo) -> bool:
    kinds = {kind.name for kind in kinds_for(model.capabilities)}
    return model.can_answer and not kinds <= {"embed", "rerank"}


def _code_of(error: BaseException) -> str:
    return error.code if isinstance(error, TokenroomError) else errors.RequestCancelledError.code


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["state"]["caller"]
    return caller


async def read_body(request: Request) -> JsonField:
    """Return the request's body, which must be a JSON object within the limits."""
    caller = caller_of(request)
    body = await caller.app.bodies.read_json(request)
    check_item_counts(body, caller.app.limits)
    return JsonField(body, left_out=caller.left_out)


def _requester_of(request: Request) -> str:
    """Return an anonymous id for the sending program, so that the bridge can queue fairly."""
    values = [value for name, value in request.scope["headers"] if name in _IDENTIFYING_HEADERS]
    host, _ = request.scope.get("client") or ("", 0)
    identity = b"\n".join([host.encode(), *values])
    return hashlib.blake2s(identity, key=_SALT, digest_size=6).hexdigest()
