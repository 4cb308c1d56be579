"""Pauses and resumes a box: on this machine through its files, and elsewhere through the room.

The larger modules are imported late, because the owner is waiting for the card.
"""

import contextlib
import time
from pathlib import Path

from tokenroom_boxagent.rest import pause_files
from tokenroom_boxagent.system import locks
from tokenroom_cli.home.box_folder import state_folder
from tokenroom_cli.output.terminal import command_name, print_lines
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BoxOfflineError, RequestCancelledError

_POLL_S = 0.05


def set_paused(settings: Settings, node: str | None, *, paused: bool) -> None:
    """Without a name, this means the boxes of this machine, or else the room's only box."""
    if not (folders := _local_folders(settings, node)):
        from tokenroom_cli.actions.orders import give_order

        give_order(settings, node, CommandType.LOAD, Order(pause=paused))
        return
    wishes = {folder: pause_files.write_wish(folder, paused=paused) for folder in folders}
    if not (running := list(filter(_is_running, folders))):
        state = "paused" if paused else "without a pause"
        print_lines([f"No box is running on this machine. It will start {state}."])
    for folder in running:
        print_lines([_outcome(folder, wishes[folder], settings)])


def _local_folders(settings: Settings, node: str | None) -> list[Path]:
    if node is None:
        return sorted(lock.parent for lock in (settings.home / "boxes").glob("*/lock"))
    folders = [state_folder(settings.model_copy(update={"node": node}))]
    folders += [state_folder(settings)] if node == settings.node else []
    return list(filter(_is_running, folders))[:1]


def _is_running(folder: Path) -> bool:
    with contextlib.ExitStack() as held:
        return (folder / "lock").exists() and not locks.try_lock_state(folder, held)


def _outcome(folder: Path, wish: pause_files.Wish, settings: Settings) -> str:
    from tokenroom_cli.output.progress import ProgressDisplay

    limits, started_at = settings.limits, time.monotonic()
    timeout_s = limits.resume_s  # for the first receipt
    with ProgressDisplay() as progress:
        while time.monotonic() - started_at < timeout_s and _is_running(folder):
            if (receipt := pause_files.read_receipt(folder)).id == wish.id:
                if receipt.is_final:
                    return receipt.message
                progress(receipt.message, 0, 0)
                timeout_s = limits.engine_start_s + limits.resume_s
            if pause_files.read_wish(folder).id != wish.id:
                raise RequestCancelledError(
                    "A later `pause` or `resume` has taken this one's place."
                )
            time.sleep(_POLL_S)
    raise BoxOfflineError(
        "The box on this machine did not answer. It may be stopping, or of an older release. "
        f"That is saved for its next start, and `{command_name()} status` shows its state."
    )
