"""Sets up the log: one line for each event on standard error, as text or as JSON."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from tokenroom_cli.output.terminal import MESSAGES


@contextlib.contextmanager
def _as_if_missing(package: str) -> Iterator[None]:
    """Make importing a package fail for a while, unless it is imported already."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)
    try:
        yield
    finally:
        if modules[package] is None:
            del modules[package]


# If structlog finds rich, it loads 5 MB of it, for a kind of traceback that we never print.
with _as_if_missing("rich"):
    import structlog


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because progress bars replace it while they are drawn.
        with contextlib.suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)


def configure(level: str, log_format: str) -> None:
    as_json = log_format == "json"
    add_level_and_time: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso" if as_json else "%H:%M:%S", utc=as_json),
    ]
    text_renderer = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        sort_keys=False,
        pad_event_to=18,
        repr_native_str=True,
        exception_formatter=structlog.dev.plain_traceback,  # the default would print local values
    )
    rendering: list[structlog.typing.Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer(default=str)]
        if as_json
        else [text_renderer]
    )
    handler = _ToStderr()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
            foreign_pre_chain=[*add_level_and_time, structlog.stdlib.ExtraAdder()],
        )
    )
    # Other libraries stay at warnings even when debugging: they log URLs and bodies.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tokenroom").setLevel(level.upper())
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub").disabled = True
    logging.captureWarnings(as_json)
    MESSAGES.handlers, MESSAGES.propagate = [handler] if as_json else [], False
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            *add_level_and_time,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=lambda *_: logging.getLogger("tokenroom"),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
