"""Finds out what kind of engine an --engine names, and builds the adapter for it."""

from dataclasses import replace

from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.engines.base import Engine
from tokenroom_boxagent.engines.detect import detect
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS, EngineKind
from tokenroom_boxagent.engines.litellm import LiteLLM
from tokenroom_boxagent.engines.llama_router import LlamaRouter
from tokenroom_boxagent.engines.llamacpp import LlamaServer
from tokenroom_boxagent.engines.lmstudio import LMStudio
from tokenroom_boxagent.engines.ollama import Ollama
from tokenroom_boxagent.engines.openai import OpenAIEngine
from tokenroom_boxagent.engines.whispercpp import WhisperServer
from tokenroom_boxagent.output.json_path import text
from tokenroom_common.hostnames import is_local
from tokenroom_protocol.errors import SetupError


async def connect(spec: EngineSpec, endpoint: Endpoint) -> tuple[EngineKind, Engine]:
    if vendor := spec.vendor:
        spec.check_hosted()
        key = vendor.key if spec.kind == vendor.key else vendor.api.key
        kind = replace(
            vendor.api, key=key, title=vendor.title, prefix=spec.prefix, hosted=vendor.key
        )
        return kind, OpenAIEngine(endpoint, kind, spec.models)
    if spec.may_hold_litellms_key and await _is_studio_without_key(spec, endpoint):
        endpoint.drop_key()
    if spec.other_urls:
        await _find_port(spec, endpoint)
    if spec.kind == "openai":
        kind = replace(ENGINE_KINDS["openai"], prefix=spec.prefix)
    else:
        kind = ENGINE_KINDS[spec.kind] if spec.kind else await detect(endpoint)
    if spec.studios and kind.key != "litellm":
        raise SetupError(
            f"Only LiteLLM takes the option `lmstudio`, and the engine at {endpoint.name} is "
            f"{kind.title}. Drop it from --engine, or add kind=litellm."
        )
    match kind.key:
        case "litellm":
            return kind, LiteLLM(endpoint, kind)
        case "ollama":
            return kind, Ollama(endpoint)
        case "lmstudio":
            return kind, LMStudio(endpoint, kind)
        case "whispercpp":
            return kind, WhisperServer(endpoint, next(iter(spec.models), WhisperServer.name))
        case "llamacpp":
            is_router = text(await endpoint.get("/props"), "role") == "router"
            return kind, LlamaRouter(endpoint) if is_router else LlamaServer(endpoint)
        case "openai" if not spec.models and (spec.kind or not is_local(spec.host)):
            # Someone pays for each of these, so the operator must choose them.
            raise SetupError(
                f"Name the models to share: --engine '{spec.url}{kind.prefix}?model=NAME'."
            )
    # An older uzu has no model list at all.
    unlisted = kind.key in ("openai", "uzu") or kind.loads_on_demand
    return kind, OpenAIEngine(endpoint, kind, spec.models if unlisted else ())


async def _is_studio_without_key(spec: EngineSpec, endpoint: Endpoint) -> bool:
    """Return whether an LM Studio answers there with no key. If it needs one, that is its own."""
    signature = ENGINE_KINDS["lmstudio"].signature
    assert signature is not None
    async with Endpoint(endpoint.url, None, endpoint.limits) as keyless:
        answer = await keyless.get_bytes(signature[0])
    return bool(answer) if spec.kind else signature[1] in answer  # an empty list has no signature


async def _find_port(spec: EngineSpec, endpoint: Endpoint) -> None:
    """Point the endpoint at the first of the usual ports on which this kind of engine answers.

    If none does, whatever answers on the first port is taken for that kind, as the operator said.
    """
    faults: dict[str, str] = {}
    for url in (spec.url, *spec.other_urls):
        endpoint.point_at(url)
        try:
            if (await detect(endpoint)).key == spec.kind:
                return
        except EngineDownError as error:
            faults[url] = error.message
        except SetupError:  # it refused our key, and may well be another program
            continue
    endpoint.point_at(spec.url)
    if spec.url in faults:
        raise EngineDownError(" ".join(faults.values()))
