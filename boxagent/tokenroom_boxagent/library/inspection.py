"""Finds out what a source is, for `library add`: its files' hashes, and what the model can do."""

from functools import partial

from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import EMBEDS, RERANKS, TRANSCRIBES
from tokenroom_boxagent.engines.llamacpp import template_thinks
from tokenroom_boxagent.files import gguf_header, preview, whisper_header
from tokenroom_boxagent.files.fingerprint import sizes_in
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.managed.embedding import EmbeddingSetup
from tokenroom_boxagent.managed.fit import LEAST_DEFAULT_CTX
from tokenroom_boxagent.managed.launch_planner import check_tuning
from tokenroom_boxagent.managed.whisper_launch import refuse_other_options
from tokenroom_boxagent.system.threads import Progress, run_with_progress
from tokenroom_boxagent.weights.store import WeightStore
from tokenroom_protocol.identity import RANK_POOLING, ModelIdentity
from tokenroom_protocol.library import Inspection, Traits
from tokenroom_protocol.weights import Weights
from tokenroom_protocol.work.kinds import kinds_for

# The guess must be low: a box that thinks a model too large never fetches it to ask its engine.
_SHARE_OF_WEIGHTS, _SHARE_WITHOUT_EXPERTS, _SHARE_OF_CACHE = 0.9, 0.05, 0.5
_INFILL_FIELDS = ("tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id")


async def inspect(
    pin: Pin, store: WeightStore, folders: ModelFolders, progress: Progress
) -> Inspection:
    weights = await store.describe(pin.source, progress)
    draft = await store.describe(pin.draft, progress) if pin.draft else None
    traits = await run_with_progress(partial(_read_traits, pin, weights, folders), progress)
    return Inspection(weights=weights, draft=draft, traits=traits)


def _read_traits(pin: Pin, weights: Weights, folders: ModelFolders, progress: Progress) -> Traits:
    with preview.previewed(pin.sources, folders, progress) as files:
        assert files is not None  # describing the starter model has built it
        if whisper_header.shape_of(files[0].parts[0]):
            refuse_other_options(pin, pin.options.to_payload())
            return _traits(TRANSCRIBES, weights.size, None)
        for draft in files[1:]:
            gguf_header.read_shape(draft.parts[0])  # raises unless it is a whole GGUF model
        return _gguf_traits(pin, weights, files[0])


def _gguf_traits(pin: Pin, weights: Weights, files: ModelFiles) -> Traits:
    shape, fields = gguf_header.read_shape(files.parts[0]), gguf_header.read_fields(files.parts[0])
    check_tuning(pin, pin.options.tuning, shape)
    label = weights.parts[0].name[:100]
    if setup := EmbeddingSetup.plan(pin, pin.options, shape, pin.ctx):
        sha256 = weights.parts[0].sha256 if len(weights.parts) == 1 else None
        identity = ModelIdentity(label=label, sha256=sha256, pooling=setup.pooling)
        capabilities = RERANKS if setup.pooling == RANK_POOLING else EMBEDS
        return _traits(capabilities, weights.size * _SHARE_OF_WEIGHTS, identity)
    template = str(fields.get("tokenizer.chat_template", ""))
    can = {
        "tools": "tools" in template,
        "vision": files.projector is not None,
        "thinking": template_thinks(template),
    }
    least = weights.size * (
        _SHARE_WITHOUT_EXPERTS if pin.options.experts_in_ram else _SHARE_OF_WEIGHTS
    )
    least += (pin.ctx or LEAST_DEFAULT_CTX) * shape.kv_bytes_per_token * _SHARE_OF_CACHE
    identity = ModelIdentity(label=label).completed_by(sizes_in(fields))
    traits = _traits(tuple(filter(can.get, can)), least, identity)
    fills_in = any(name in fields for name in _INFILL_FIELDS)
    return traits.model_copy(update={"features": traits.features + ["infill"] * fills_in})


def _traits(
    capabilities: tuple[str, ...], least_bytes: float, identity: ModelIdentity | None
) -> Traits:
    return Traits(
        capabilities=list(capabilities),
        features=[kind.name for kind in kinds_for(capabilities)],
        least_bytes=int(least_bytes),
        identity=identity,
    )
