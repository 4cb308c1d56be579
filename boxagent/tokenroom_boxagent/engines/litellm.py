"""The adapter for the LiteLLM proxy. It asks the LM Studios behind it which models are loaded."""

import asyncio
import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from tokenroom_boxagent.engines.base import EMBEDS, EngineModel, Location
from tokenroom_boxagent.engines.engine_errors import EngineDownError, unloaded
from tokenroom_boxagent.engines.litellm_routes import StudioRoutes, read_routes
from tokenroom_boxagent.engines.lmstudio import LMStudio
from tokenroom_boxagent.engines.openai import OpenAIEngine, context_in
from tokenroom_boxagent.output.json_path import at, count, text
from tokenroom_protocol.errors import SetupError, TokenroomError
from tokenroom_protocol.text import shorten

_UNREADABLE = (
    "LiteLLM does not show /v1/model/info to this box, so nothing says that LM Studio serves it. "
    "Use a key that may read that path."
)
_NOT_MARKED = (
    "tokenroom only observes it. If LM Studio serves it, add `runtime: lm-studio` to the route's "
    "`model_info` in LiteLLM."
)


@dataclass(frozen=True)
class Outage:
    """Why an LM Studio does not answer, and since when."""

    reason: str
    since: float


@dataclass
class LiteLLM(OpenAIEngine):
    studios: dict[str, LMStudio] = field(default_factory=dict)
    """By address, those that the box's settings name. Each has an endpoint and key of its own."""
    attached: dict[str, LMStudio | None] = field(default_factory=dict)
    """Those that the box has as engines of their own. None stands for one that has not answered."""
    routes: StudioRoutes | None = None
    """What LiteLLM last said about its routes; None until it has said anything."""
    outages: dict[str, Outage] = field(default_factory=dict)
    _listed: frozenset[str] = frozenset()

    @property
    def addresses_in_use(self) -> set[str]:
        """The named LM Studios that its routes lead to."""
        return {place.address for place in self.routes.locations.values()} if self.routes else set()

    async def models(self) -> list[EngineModel]:
        """List the routes, but one to a named LM Studio only while its model is loaded there."""
        listed = await self._model_list()
        self._listed = frozenset(listed)
        contexts = await self._read_model_info()
        addresses = self.studios.keys() | self.addresses_in_use
        self.outages = {at: outage for at, outage in self.outages.items() if at in addresses}
        answers = await asyncio.gather(*map(self._loaded_on, addresses))
        loaded = {location: model for answer in answers for location, model in answer.items()}
        models = []
        for route in filter(None, listed):
            if (location := self.locate(route)) is None:
                models.append(
                    EngineModel(route, context_in(listed[route]) or contexts.get(route, 0))
                )
            elif model := loaded.get(location):
                made_for = EMBEDS if model.embeds else None
                models.append(EngineModel(route, model.ctx, model.slots, made_for, size=model.size))
        return models

    def locate(self, route: str) -> Location | None:
        """Return the model behind a route, if it is on a named LM Studio."""
        return self.routes.locations.get(route) if self.routes else None

    def why_no_pin(self, route: str) -> str:
        """Return why a route cannot be pinned, or "" if it can."""
        if self.routes is None:
            return _UNREADABLE
        if route in self._listed:
            return "" if self.locate(route) else self.routes.obstacles.get(route, _NOT_MARKED)
        for pattern, why in self.routes.obstacles.items():
            if "*" in pattern and fnmatchcase(route, pattern):
                return why
        offered = shorten(", ".join(sorted(self._listed)), 600) or "none"
        return f"LiteLLM offers no such route to this box's key. It offers: {offered}."

    async def _read_model_info(self) -> dict[str, int]:
        """Update `routes` if LiteLLM tells them, and return the context size of each route."""
        info = await self.endpoint.get("/v1/model/info") or await self.endpoint.get("/model/info")
        if not isinstance(deployments := at(info, "data"), list):
            return {}
        host = urlsplit(self.endpoint.url).hostname or ""
        self.routes = read_routes(deployments, host, self.studios.keys() | self.attached.keys())
        return {
            text(deployment, "model_name"): count(deployment, "model_info", "max_input_tokens")
            for deployment in deployments
        }

    def _studio(self, address: str) -> LMStudio:
        if studio := self.studios.get(address) or self.attached.get(address):
            return studio
        raise EngineDownError(f"The engine at {address} has not answered yet.")

    async def _loaded_on(self, address: str) -> dict[Location, EngineModel]:
        """Return the models that an LM Studio has loaded. Its failure spares the other routes."""
        try:
            models = await self._studio(address).models()
        except TokenroomError as error:
            earlier = self.outages.get(address)
            since = earlier.since if earlier else time.monotonic()
            self.outages[address] = Outage(f"LM Studio cannot be asked. {error.message}", since)
            return {}
        self.outages.pop(address, None)
        return {Location(address, model.name): model for model in models}

    async def _loaded_name(self, model: EngineModel) -> str:
        if location := self.locate(model.name):
            try:
                loaded = await self._studio(location.address).models()
            except SetupError as error:  # it refuses our key, which is not the caller's fault
                raise EngineDownError(error.message) from None
            if all(other.name != location.model for other in loaded):
                raise unloaded(model.name)
        return model.name
