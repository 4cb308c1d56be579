"""Reads OpenAI's embeddings request, and writes its answer."""

from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult


def read_request(body: JsonField) -> tuple[EmbedRequest, bool]:
    """Return the request, and whether its vectors are wanted in base64."""
    texts = body["input"]
    match texts.value:
        case str(text):
            texts = JsonField([text], texts.path)
        case [int(), *_] | [list(), *_]:
            raise texts.invalid(
                "token arrays cannot be served, as each model has its own tokenizer; send text "
                "(in LangChain: check_embedding_ctx_length=False)"
            )
    encoding = body["encoding_format"].one_of("float", "base64", default="float")
    fields = {"model": body["model"] if body["model"].value else None, "embed": texts}
    others = {"dimensions": body["dimensions"], "truncate": _truncates(body)}
    return validate(EmbedRequest, fields | others), encoding == "base64"


def _truncates(body: JsonField) -> bool:
    """Return whether to cut long texts. OpenAI has no such option, so each server names its own."""
    body.refuse({"truncation_side": ("right",)}, "A text can be cut only at its end.")
    if limit := body["truncate_prompt_tokens"]:  # vLLM's, where -1 means the context
        if limit.integer() < 1 and limit.integer() != -1:
            raise limit.invalid("should be -1 or at least 1")
        return True
    switch = body["truncate"] or body["truncation"]
    if isinstance(switch.value, str):
        return JsonField(switch.value.upper(), switch.path).one_of("END", "NONE") == "END"
    return switch.flag()


def embedding_list(result: EmbedResult, in_base64: bool) -> Json:
    vectors = result.embeddings if in_base64 else result.vectors
    tokens = result.usage.prompt_tokens
    return {
        "object": "list",
        "model": result.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
