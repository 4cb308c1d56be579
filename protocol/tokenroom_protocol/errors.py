"""One exception class per error code, and their form on the wire."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from tokenroom_protocol.text import shorten


class TokenroomError(Exception):
    """The base of every error. `code` is the wire's `errorCode`; `details` are its other fields."""

    code: str = "error"
    _by_code: ClassVar[dict[str, type["TokenroomError"]]] = {}

    def __init__(self, message: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.details: dict[str, Any] = dict(details or {})

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)

    def to_payload(self) -> dict[str, Any]:
        return {**self.details, "ok": False, "error": self.message, "errorCode": self.code}

    @staticmethod
    def from_payload(payload: Mapping[str, Any]) -> "TokenroomError":
        """Return the error in a response. An unknown code gives the base class, with that code."""
        code = shorten(str(payload.get("errorCode") or ModelError.code))
        details = {k: v for k, v in payload.items() if k not in _RESPONSE_FIELDS}
        kind = TokenroomError._by_code.get(code, TokenroomError)
        error = kind(shorten(str(payload.get("error") or code), 2000), details)
        error.code = code
        return error

    def _number(self, name: str) -> int:
        value = self.details.get(name)
        return value if isinstance(value, int) else 0

    def _names(self, name: str) -> list[str]:
        value = self.details.get(name)
        return [str(item) for item in value] if isinstance(value, list) else []


_RESPONSE_FIELDS = {"requestId", "ok", "error", "errorCode"}


class ModelUnavailableError(TokenroomError):
    """No card has the model, or none was named and none is loaded."""

    code = "model_unavailable"

    @property
    def available(self) -> list[str]:
        return self._names("available")

    @property
    def lost_boxes(self) -> list[str]:
        """The boxes that had the model and were lost lately. If there are any, a retry may help."""
        return self._names("lostBoxes")

    @property
    def paused_boxes(self) -> list[str]:
        """The boxes that have the model on a card which is paused or yielded."""
        return self._names("pausedBoxes")

    def naming_only(self, may_name: Callable[[str], bool]) -> "ModelUnavailableError":
        """Return this error without the loaded models that its reader must not learn of."""
        names = list(filter(may_name, self.available))
        if names == self.available:
            return self
        allowed = _loaded(names) if names else "No model that you may use is loaded."
        cause, has_list, _ = self.message.partition(" Loaded: ")
        message = f"{cause} {allowed}" if has_list else cause
        return ModelUnavailableError(message, self.details | {"available": names})


class BadRequestError(TokenroomError):
    """The request is incomplete, invalid or past a size limit."""

    code = "bad_request"

    @property
    def param(self) -> str | None:
        """The path of the field at fault, if it is one field."""
        value = self.details.get("param")
        return value if isinstance(value, str) else None


class RequestTimeoutError(TokenroomError):
    """No answer came within the deadline."""

    code = "timeout"


class BoxOfflineError(TokenroomError):
    """The box or its engine went away and no other could take over."""

    code = "box_offline"

    @property
    def may_have_crashed_engine(self) -> bool:
        """Whether the engine crashed while it was reading this request."""
        return bool(self.details.get("suspect"))

    @property
    def engine_hung(self) -> bool:
        """Whether the engine hung instead of dying. It may have hung before the request came."""
        return self.details.get("hung") is True

    @property
    def pool_was_full(self) -> bool:
        """Whether the context that the request shared with others ran out."""
        return self.details.get("poolFull") is True


class ContextExceededError(TokenroomError):
    """The prompt does not fit the model's context."""

    code = "context_exceeded"

    @property
    def prompt_tokens(self) -> int:
        return self._number("promptTokens")

    @property
    def ctx(self) -> int:
        return self._number("ctx")


class ModelError(TokenroomError):
    """The engine reported an error. Such a request is not tried elsewhere."""

    code = "model_error"

    @property
    def engine_status(self) -> int:
        """The engine's HTTP status, or 0."""
        return self._number("engineStatus")


class OverloadedError(TokenroomError):
    """A queue is full. Try again shortly."""

    code = "overloaded"


class RequestCancelledError(TokenroomError):
    """The requester cancelled, or stayed away for too long."""

    code = "cancelled"


class ForbiddenError(TokenroomError):
    """The relay refused the token, or a box refused an operator's command."""

    code = "forbidden"


class ModelNotLoadedError(TokenroomError):
    """The box that was asked directly has other models."""

    code = "model_not_loaded"

    @property
    def loaded_models(self) -> list[str]:
        return self._names("loadedModels")


class NoModelLoadedError(TokenroomError):
    """The box that was asked directly has no model."""

    code = "no_model_loaded"


class UnreachableError(TokenroomError):
    """The relay cannot be reached or no bridge answers. Raised locally, never sent."""

    code = "unreachable"


class SetupError(TokenroomError):
    """A setting, a file or the machine keeps a role from starting. Raised locally, never sent."""

    code = "setup"


def model_unavailable(
    model: str | None, loaded: Iterable[str], lost_boxes: Sequence[str] = ()
) -> ModelUnavailableError:
    names, lost = sorted(loaded), sorted(lost_boxes)
    sentences = [f"No card has the model {model!r}." if model else "No model was named."]
    if lost:
        boxes = f"The {'boxes' if len(lost) > 1 else 'box'} {shorten(', '.join(map(repr, lost)))}"
        sentences.append(
            f"{boxes} had {'it' if model else 'one'} and went offline. "
            "Retry soon, or check that `tokenroom box` runs there and reaches the relay."
        )
    if names or not lost:
        none = "No model is loaded: start a box with `tokenroom box`."
        sentences.append(_loaded(names) if names else none)
    details = {"available": names} | ({"lostBoxes": lost} if lost else {})
    return ModelUnavailableError(" ".join(sentences), details)


def model_paused(model: str, why: str, loaded: Iterable[str], boxes: list[str]) -> TokenroomError:
    names = sorted(loaded)
    message = f"No card serves {repr(model) if model else 'a model'} now. {why}"
    details = {"available": names, "pausedBoxes": boxes}
    return ModelUnavailableError(f"{message} {_loaded(names)}" if names else message, details)


def _loaded(names: list[str]) -> str:
    return f"Loaded: {shorten(', '.join(names), 1000)}."


def model_required(loaded: Iterable[str]) -> BadRequestError:
    names = shorten(", ".join(sorted(loaded)), 1000)
    return BadRequestError(
        f"There are several models, so name one in `model`: {names}.", {"param": "model"}
    )


def hosted_model_required(hosted: Iterable[str]) -> BadRequestError:
    names = shorten(", ".join(sorted(hosted)), 1000)
    return BadRequestError(
        f"A request leaves for a vendor only if it names the model in `model`: {names}.",
        {"param": "model"},
    )


def context_exceeded(prompt_tokens: int, ctx: int) -> ContextExceededError:
    return ContextExceededError(
        f"The prompt has {prompt_tokens} tokens but the context holds {ctx}. Shorten the messages.",
        {"promptTokens": prompt_tokens, "ctx": ctx},
    )


def overloaded(limit: str, value: int) -> OverloadedError:
    return OverloadedError(f"Too many requests are waiting (limit {limit}: {value}). Retry soon.")


def timed_out(seconds: float) -> RequestTimeoutError:
    return RequestTimeoutError(f"No answer within {seconds:g} s (limit deadline_s).")
