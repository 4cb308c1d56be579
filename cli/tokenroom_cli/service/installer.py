"""Installs and removes a role's service, and takes back an installation that fails."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from platform import system

import typer
from pydantic import ValidationError

from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.service.checks import checked_settings
from tokenroom_cli.service.definition import Receipt, Service
from tokenroom_cli.service.launchd import Launchd
from tokenroom_cli.service.manager import Manager, State
from tokenroom_cli.service.systemd import Systemd
from tokenroom_common import storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

_HUB = ["up", "--no-box", "--relay-host", "0.0.0.0"]


def install(role: str, flags: list[str], commands: typer.Typer) -> None:
    manager = _manager(role)
    before = manager.state()
    earlier = _receipt(manager, before)
    if earlier:
        _refuse_to_lose_secrets(role, earlier)
    arguments = [*(_HUB if role == "hub" else [role]), *flags]
    service = Service.like_this_process(role, arguments, checked_settings(arguments, commands))
    if before.running:
        tell("Restarting the service. Its running requests finish first.")
    _apply(manager, service, before, earlier)

    print(f"{'Updated and restarted' if earlier else 'Installed and started'} {manager.path}.")
    print(manager.keep_after_logout())
    print(f"  Runs       {shlex.join(['tokenroom', *arguments])}")
    print(f"  As         {'you' if os.geteuid() else 'root'}, in {service.folder}")
    print(f"  Variables  {', '.join(service.variables)}")
    if service.secrets:
        print(f"  Secrets    {', '.join(service.secrets)}, kept in {service.secrets_file}")
    print(f"  Logs       {manager.logs_command}")
    had = {*earlier.variables, *earlier.secrets} if earlier else set()
    if dropped := sorted(had - {*service.variables, *service.secrets}):
        tell(f"The service no longer has {', '.join(dropped)}, which this shell does not set.")
    if service.prints_secret:
        command = command_name()
        tell(
            "The line for the hub is a secret, so the service does not log it. If you lack it, run "
            f"`{command} service uninstall {role}`, then `{command} {shlex.join(arguments)}`, "
            "and install again. The line stays the same."
        )


def uninstall(role: str) -> None:
    manager = _manager(role)
    if not os.path.lexists(manager.path):
        other = "with sudo" if os.geteuid() else "as the user who installed it"
        print(f"There is no {manager.path}. If the service runs, repeat this {other}.")
        return
    state = manager.state()
    receipt = _receipt(manager, state)
    if state.running:
        tell("Stopping the service. Its running requests finish first.")
        manager.stop()
    manager.disable()
    if receipt:
        _put(receipt.secrets_file, None)
    _put(manager.path, None)
    manager.reload()
    print(f"Stopped and removed {manager.path}. The room and the models stay.")


def _manager(role: str) -> Manager:
    if sys.platform == "win32":
        raise SetupError("A service needs systemd or launchd. On Windows, use WSL or Docker.")
    return Launchd(role) if system() == "Darwin" else Systemd(role)


def _receipt(manager: Manager, state: State) -> Receipt | None:
    """Return what we installed earlier, if anything. Refuse a service that is someone else's."""
    path = manager.path
    if state.file and state.file.exists() and state.file.resolve() != path.resolve():
        path = state.file  # ours would hide it, or be hidden by it
    elif not os.path.lexists(path):
        return None
    elif not path.is_symlink():
        with contextlib.suppress(ValidationError):
            return Receipt.model_validate_json(manager.receipt_in(_read(path) or b""))
    raise SetupError(
        f"{path} was not written by this command, so it is left alone. Remove or rename it first."
    )


def _refuse_to_lose_secrets(role: str, earlier: Receipt) -> None:
    """Without its token or key, a service would start another room or admit any client."""
    if missing := [name for name in earlier.secrets if name not in os.environ]:
        raise SetupError(
            f"The service has {', '.join(missing)}, which this shell does not set. To keep that, "
            f"run `. {shlex.quote(str(earlier.secrets_file))}` first. To drop it, run "
            f"`{command_name()} service uninstall {role}` first."
        )


def _apply(manager: Manager, service: Service, before: State, earlier: Receipt | None) -> None:
    """Write the files and start the service. If a step fails, put everything back."""
    files: list[tuple[Path, bytes | None, int]] = [
        (service.secrets_file, service.secrets_script, 0o600),
        (manager.path, manager.render(service), 0o644),
    ]
    if earlier and earlier.secrets_file != service.secrets_file:
        files.append((earlier.secrets_file, None, 0o600))
    undo: list[Callable[[], None]] = [partial(_put, p, _read(p), mode) for p, _, mode in files]
    undo.append(manager.reload)
    try:
        for file in files:
            _put(*file)
        manager.reload()
        if not before.enabled:
            undo.insert(0, manager.disable)
        manager.enable()
        if before.running:
            undo.append(manager.restart)
        else:
            undo.insert(0, manager.stop)
        manager.restart()
    except (SetupError, KeyboardInterrupt):
        for step in undo:
            try:
                step()
            except SetupError as error:
                tell(f"While taking the change back: {error.message}")
        tell("The earlier service is kept." if earlier else "The service was not installed.")
        raise


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {plain_reason(error)}.") from None


def _put(path: Path, content: bytes | None, mode: int = 0o600) -> None:
    """Write a file, or delete it if `content` is None."""
    if content is not None:
        storage.write_atomically(path, content, mode=mode)
        return
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot delete {path}: {plain_reason(error)}.") from None
