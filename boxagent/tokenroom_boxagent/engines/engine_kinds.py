"""The table of known engines: each one's port, how to recognise it, and where its API differs."""

from dataclasses import dataclass, field

from tokenroom_boxagent.engines import rewording, thinking
from tokenroom_protocol.work.engine_options import SWITCHES


@dataclass(frozen=True)
class ModelListRoute:
    """A route whose JSON lists models, and where in it their names and context sizes are."""

    path: str
    list_field: str
    name_field: str
    ctx_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineKind:
    """One program that serves models, such as vLLM. Its `key` is the `kind` of an --engine."""

    key: str
    title: str
    port: int | None
    other_ports: tuple[int, ...] = ()  # the default ports of its other releases
    prefix: str = "/v1"
    owned_by: str | None = None  # what its model list says in that field
    signature: tuple[str, bytes] | None = None  # a route, and bytes that only it answers there
    loaded_list: ModelListRoute | None = None  # needed if its model list has unloaded models too
    model_type_route: str | None = None  # gives `model_type` from the model's configuration
    loads_on_demand: bool = False
    """It loads whatever is named and does not say what is loaded, so the operator must choose."""
    answers_while_busy: bool = False  # its model list can serve as a ping
    keeps_connections: bool = True
    tokenizes_chats: bool = False  # its /tokenize takes messages
    needs_max_tokens: bool = False  # or it stops at a small limit of its own
    set_thinking: thinking.SetThinking = thinking.by_effort
    continue_fields: dict[str, bool] = field(default_factory=dict)
    """The fields that make it continue a last turn by the assistant."""
    truncate_fields: dict[str, int] = field(default_factory=dict)
    """The fields that make it truncate a text that is too long to embed."""
    headers: dict[str, str] = field(default_factory=dict)
    features: frozenset[str] = frozenset({"logprobs"})
    """What it serves beyond a plain chat. Engines ignore what they do not know, so this lists only
    what its makers document. Logprobs are the exception, since we see if they are missing."""
    takes_template_variables: bool = False
    renames: dict[str, str] = field(default_factory=dict)  # its own names for a request's fields
    chat_renames: dict[str, str] = field(default_factory=dict)  # those that only a chat has
    rewordings: tuple[rewording.Rewording, ...] = ()
    hosted: str | None = None  # the vendor, if requests to it leave the house

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port, *self.other_ports) if self.port else ()


_PENALTY = {"repeat_penalty": "repetition_penalty"}
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_OPENAI_FEATURES = frozenset({"completion", "logprobs", "logit_bias"})
_VLLM_FEATURES = _OPENAI_FEATURES | {"tokenize", "echo", "response_format"}
_VLLM_FEATURES |= {"ignore_eos", "min_tokens"}
_LLAMA_FEATURES = _OPENAI_FEATURES | {"tokenize", "echo", "response_format", "grammar"}
_LLAMA_FEATURES |= SWITCHES - {"min_tokens"}
NEWER_LIMIT_NAME = {"max_tokens": "max_completion_tokens"}

_KINDS = (
    EngineKind(
        "llamacpp",
        "llama.cpp",
        8080,
        owned_by="llamacpp",
        signature=("/props", b"generation_settings"),
        keeps_connections=False,  # it closes one after each stream, while promising to keep it
        set_thinking=thinking.by_template,
        answers_while_busy=True,
        rewordings=(rewording.json_mode_as_llama_schema, rewording.named_tool_as_required),
        other_ports=(9931,),
        features=_LLAMA_FEATURES,
        takes_template_variables=True,
    ),
    EngineKind(
        "lmstudio",
        "LM Studio",
        1234,
        signature=("/api/v1/models", b'"loaded_instances"'),
        answers_while_busy=True,
        rewordings=(rewording.json_mode_as_json_schema, rewording.named_tool_as_required),
        features=_OPENAI_FEATURES,
    ),
    EngineKind(
        "ollama",
        "Ollama",
        11434,
        signature=("/api/ps", b'"models"'),
        features=frozenset(
            {"completion", "logprobs", "response_format", "typical_p", "repeat_last_n"}
        ),
    ),
    EngineKind(
        "vllm",
        "vLLM",
        8000,
        owned_by="vllm",
        set_thinking=thinking.by_template_and_effort,
        tokenizes_chats=True,
        features=_VLLM_FEATURES,
        takes_template_variables=True,
        truncate_fields={"truncate_prompt_tokens": -1},
        continue_fields=_CONTINUE,
        answers_while_busy=True,
        renames=_PENALTY,
    ),
    EngineKind(
        "sglang",
        "SGLang",
        30000,
        owned_by="sglang",
        set_thinking=thinking.by_template_and_effort,
        continue_fields=_CONTINUE,
        answers_while_busy=True,
        renames=_PENALTY,
        model_type_route="/model_info",
        features=_VLLM_FEATURES,
        takes_template_variables=True,
    ),
    EngineKind(
        "mlx",
        "MLX",
        8080,
        loads_on_demand=True,
        set_thinking=thinking.by_template,
        renames=_PENALTY,
        rewordings=(rewording.refuse_constraints_on_mlx,),
        features=_OPENAI_FEATURES - {"logprobs"},  # its logprobs come in a form of its own
        takes_template_variables=True,
        needs_max_tokens=True,
    ),
    EngineKind(
        "exo",
        "exo",
        52415,
        owned_by="exo",
        loaded_list=ModelListRoute("/ollama/api/ps", "models", "name"),
    ),
    EngineKind(
        "nexa",
        "Nexa",
        18181,
        signature=("/", b"Nexa SDK is running"),
        set_thinking=thinking.by_flag("enable_think"),
        loads_on_demand=True,
        chat_renames=NEWER_LIMIT_NAME,
        needs_max_tokens=True,
    ),
    EngineKind(
        "lemonade",
        "Lemonade",
        13305,
        owned_by="lemonade",
        set_thinking=thinking.by_template_and_flag,
        features=_OPENAI_FEATURES - {"logit_bias"},
        takes_template_variables=True,
        loaded_list=ModelListRoute(
            "/v1/health", "all_models_loaded", "model_name", ("recipe_options", "ctx_size")
        ),
    ),
    EngineKind("uzu", "uzu", 8000, prefix="", owned_by="uzu"),
    EngineKind("apple_fm", "Apple Foundation Models", 8079, owned_by="apple"),
    EngineKind(
        "litellm",
        "LiteLLM",
        4000,
        signature=("/health/liveliness", b"alive!"),  # its /health would call every model
        headers={"x-litellm-num-retries": "0"},
        features=_OPENAI_FEATURES,
    ),
    EngineKind("whispercpp", "whisper.cpp", 8080, signature=("/", b"Whisper.cpp Server")),
    EngineKind("openai", "OpenAI-compatible", None, features=_OPENAI_FEATURES),
)
ENGINE_KINDS = {kind.key: kind for kind in _KINDS}
