"""Words error messages: escapes and shortens foreign text, and explains invalid fields."""

from pydantic import ValidationError

# Our wording for pydantic's documented error types, or for their first word.
_REASONS = {
    "value_error": "{error}",
    "literal_error": "should be {expected}",
    "greater_than": "should be greater than {gt}",
    "greater_than_equal": "should be greater than or equal to {ge}",
    "less_than": "should be less than {lt}",
    "less_than_equal": "should be less than or equal to {le}",
    "string_type": "should be a valid string",
    "string_too_short": "should have {min_length} or more characters",
    "string_too_long": "should have at most {max_length} characters",
    "too_short": "should have {min_length} or more items",
    "too_long": "should have at most {max_length} items",
    "int": "should be a valid integer",
    "float": "should be a valid number",
    "bool": "should be a valid boolean",
    "list": "should be a valid list",
    "dict": "should be an object",
    "model": "should be an object",
}


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that text cannot forge a line or drive a terminal."""
    return "".join(
        char if char in keep or not _is_control(char) else char.encode("unicode_escape").decode()
        for char in text
    )


def _is_control(char: str) -> bool:
    return char < " " or "\x7f" <= char <= "\x9f" or char in "\u2028\u2029"


def shorten(text: str, most: int = 200) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Return the path of the first invalid field, and what is wrong with it, without its value."""
    fault = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    reason = _REASONS.get(fault["type"]) or _REASONS.get(fault["type"].partition("_")[0])
    shown = reason.format_map(fault.get("ctx", {})) if reason else fault["msg"]
    return shorten(path.removeprefix(".")), shown
