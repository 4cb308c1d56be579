"""The engines that we know. Those that differ only in port, paths or field names are data."""

from dataclasses import dataclass, field

from tokenroom_boxagent.engines import rewording, thinking


@dataclass(frozen=True)
class ModelListRoute:
    """Where an engine names models: a route, the list in its JSON, and the fields of an entry."""

    route: str
    entries: str
    name: str
    ctx: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineKind:
    key: str
    title: str
    port: int | None
    prefix: str = "/v1"
    owned_by: str | None = None
    """What its model list says in `owned_by`."""
    sign: tuple[str, bytes] | None = None
    """Otherwise: a route, and something that only this engine answers there."""
    loaded: ModelListRoute | None = None
    """Says what is loaded, where the model list is a catalogue."""
    contexts: ModelListRoute | None = None
    loads_on_demand: bool = False
    """It loads whatever is named and does not say what is loaded, so the operator must choose."""
    continue_flags: dict[str, bool] | None = None
    """What makes it go on with a last turn by the assistant, if it is known to."""
    answers_while_busy: bool = False
    keeps_connections: bool = True
    """llama-server closes one after each stream, while promising to keep it."""
    thinking_switch: thinking.Switch = thinking.by_effort
    counts_chats: bool = False
    """Whether its /tokenize takes messages."""
    truncate_flags: dict[str, int] = field(default_factory=dict)
    """What makes it cut a text that is too long to embed."""
    headers: dict[str, str] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)
    rewordings: tuple[rewording.Rewording, ...] = ()
    needs_max_tokens: bool = False
    """Without `max_tokens`, it stops at a small limit of its own."""
    model_type_route: str | None = None
    """A route whose JSON has the `model_type` from the model's configuration."""
    other_ports: tuple[int, ...] = ()
    """The default ports of its other releases."""

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port, *self.other_ports) if self.port else ()


_PENALTY = {"repeat_penalty": "repetition_penalty"}
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
NEWER_LIMIT_NAME = {"max_tokens": "max_completion_tokens"}

ENGINE_KINDS = {
    kind.key: kind
    for kind in (
        EngineKind(
            "llamacpp",
            "llama.cpp",
            8080,
            "/v1",
            "llamacpp",
            ("/props", b"generation_settings"),
            keeps_connections=False,
            thinking_switch=thinking.by_template,
            answers_while_busy=True,
            rewordings=(rewording.json_mode_as_llama_schema, rewording.named_tool_as_required),
            other_ports=(9931,),
        ),
        EngineKind(
            "lmstudio",
            "LM Studio",
            1234,
            sign=("/api/v1/models", b'"loaded_instances"'),
            answers_while_busy=True,
            rewordings=(rewording.json_mode_as_json_schema, rewording.named_tool_as_required),
        ),
        EngineKind("ollama", "Ollama", 11434, sign=("/api/ps", b'"models"')),
        EngineKind(
            "vllm",
            "vLLM",
            8000,
            owned_by="vllm",
            thinking_switch=thinking.by_template_and_effort,
            counts_chats=True,
            truncate_flags={"truncate_prompt_tokens": -1},
            continue_flags=_CONTINUE,
            answers_while_busy=True,
            renames=_PENALTY,
        ),
        EngineKind(
            "sglang",
            "SGLang",
            30000,
            owned_by="sglang",
            thinking_switch=thinking.by_template_and_effort,
            continue_flags=_CONTINUE,
            answers_while_busy=True,
            renames=_PENALTY,
            model_type_route="/model_info",
        ),
        EngineKind(
            "mlx",
            "MLX",
            8080,
            loads_on_demand=True,
            thinking_switch=thinking.by_template,
            renames=_PENALTY,
            rewordings=(rewording.refuse_constraints_on_mlx,),
            needs_max_tokens=True,
        ),
        EngineKind(
            "exo",
            "exo",
            52415,
            owned_by="exo",
            loaded=ModelListRoute("/ollama/api/ps", "models", "name"),
        ),
        EngineKind(
            "nexa",
            "Nexa",
            18181,
            sign=("/", b"Nexa SDK is running"),
            thinking_switch=thinking.by_flag("enable_think"),
            loads_on_demand=True,
            renames=NEWER_LIMIT_NAME,
            needs_max_tokens=True,
        ),
        EngineKind(
            "lemonade",
            "Lemonade",
            13305,
            owned_by="lemonade",
            thinking_switch=thinking.by_template_and_flag,
            loaded=ModelListRoute(
                "/v1/health", "all_models_loaded", "model_name", ("recipe_options", "ctx_size")
            ),
        ),
        EngineKind("uzu", "uzu", 8000, prefix="", owned_by="uzu"),
        EngineKind("apple_fm", "Apple Foundation Models", 8079, owned_by="apple"),
        EngineKind(
            "litellm",
            "LiteLLM",
            4000,
            sign=("/health/liveliness", b"alive!"),  # its /health would call every model
            contexts=ModelListRoute(
                "/model/info", "data", "model_name", ("model_info", "max_input_tokens")
            ),
            headers={"x-litellm-num-retries": "0"},
        ),
        EngineKind("openai", "OpenAI-compatible", None),
    )
}
