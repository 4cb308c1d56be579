"""Carries out `tokenroom library`, and prints the library for it and for `status`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tokenroom._library import LibraryEditor
from tokenroom._library_view import ModelView, view_of
from tokenroom._operator import connect_operator
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import command_name, print_json, print_lines, table_lines, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.cards import ModelState
from tokenroom_protocol.commands import Operation, Order
from tokenroom_protocol.library import Entry

_HEADER = ["MODEL", "STATE", "SIZE", "COPIES", "IDLE", "ON DISK", "SOURCE"]
_POLL_S = 0.05


def add(
    settings: Settings,
    model: str,
    order: Order,
    *,
    node: str | None,
    copies: int,
    idle_s: float | None,
) -> None:
    async def run(progress: ProgressDisplay) -> str:
        def show(operation: Operation) -> None:
            if operation.task:
                progress(operation.task, operation.done, operation.total)

        async with _editing(settings) as editor:
            entry = await editor.add(model, order, show, node=node, copies=copies, idle_s=idle_s)
            await _warn_if_unavailable(editor, entry, settings)
        return f"{model!r} is in the library, with {_size(entry.weights.size)}. {_policy(entry)}"

    with ProgressDisplay() as progress:
        message = asyncio.run(run(progress))
    print_lines([message])


def change(settings: Settings, model: str, *, copies: int | None, idle_s: float | None) -> None:
    async def run() -> Entry:
        given = {"copies": copies, "idleS": idle_s}
        async with _editing(settings) as editor:
            return await editor.change(model, **{k: v for k, v in given.items() if v is not None})

    print_lines([f"{model!r} is changed. {_policy(asyncio.run(run()))}"])


def drop(settings: Settings, model: str) -> None:
    async def run() -> None:
        async with _editing(settings) as editor:
            await editor.drop(model)

    asyncio.run(run())
    print_lines([f"{model!r} has left the library. Its files stay until the disk is needed."])


def show(settings: Settings, *, as_json: bool) -> None:
    async def read() -> tuple[int, list[ModelView]]:
        async with _editing(settings) as editor:
            library, listing = await asyncio.gather(editor.read(), editor.operator.bridge_listing())
            return library.version, view_of(library, editor.boxes, listing)

    version, models = asyncio.run(read())
    if as_json:
        print_json({"version": version, "models": [model.to_payload() for model in models]})
    elif models:
        print_lines(lines_for(models))
    else:
        print(f"The library is empty. Add a model with `{command_name()} library add`.")


def lines_for(models: list[ModelView]) -> list[str]:
    """Return a table of the models, and then why each is where it is, or nowhere."""
    rows = (
        [
            *(m.model, m.state, _size(m.size), m.copies or None),
            *(None if m.idle_s is None else f"{m.idle_s:g} s", ", ".join(m.on_disk) or None),
            m.source,
        ]
        for m in models
    )
    names_by_reason: dict[str, list[str]] = {}
    for model in models:
        if model.reason:
            names_by_reason.setdefault(model.reason, []).append(model.model)
    return [
        *table_lines(_HEADER, rows),
        *(line for model in models for line in _cards_and_transfers(model)),
        *(f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items()),
    ]


def _cards_and_transfers(view: ModelView) -> list[str]:
    lines = [f"{view.model} on card {c.gpu} of {c.node}: {c.reason}" for c in view.cards]
    lines += [
        f"{view.model} to {t.node}: {_size(t.done)} of {_size(t.total)} from {t.origin or '?'}, "
        f"at {t.bytes_per_s / 1e6:.1f} MB/s."
        for t in view.transfers
    ]
    return lines


@contextlib.asynccontextmanager
async def _editing(settings: Settings) -> AsyncIterator[LibraryEditor]:
    async with connect_operator(settings) as operator:
        editor = LibraryEditor(operator, await operator.boxes(), settings.operator_keys)
        yield editor
    for warning in editor.warnings:
        tell(f"Warning: {warning}")


async def _warn_if_unavailable(editor: LibraryEditor, entry: Entry, settings: Settings) -> None:
    """Wait until programs can ask for a new entry. Warn if they will get no answer."""
    reason = "No bridge of this release answers, so nothing loads it."
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(settings.limits.heartbeat_s * 2):
            while listing := await editor.operator.bridge_listing():
                if info := next((m for m in listing.models if m.model == entry.model), None):
                    if info.state not in (None, ModelState.UNAVAILABLE):
                        return
                    reason = info.reason or reason
                await asyncio.sleep(_POLL_S)
    editor.warnings.append(f"It cannot be loaded just now. {reason}")


def _policy(entry: Entry) -> str:
    if entry.copies:
        copies = "One copy is" if entry.copies == 1 else f"{entry.copies} copies are"
        return f"{copies} kept loaded; `{command_name()} library list` shows where."
    idle = "" if entry.idle_s is None else f", and is unloaded after {entry.idle_s:g} idle seconds"
    return f"It loads when it is asked for{idle}."


def _size(size: int) -> str:
    if size < 1e6:
        return f"{size / 1e3:.0f} kB"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
