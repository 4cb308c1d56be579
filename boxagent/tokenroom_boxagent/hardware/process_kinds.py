"""Tells whose a process is: a box's, the desktop's, or another program's. Its calls block."""

import contextlib
import enum
import math
import os
import re
import time
from dataclasses import dataclass

import psutil

from tokenroom_boxagent.system.process_guard import WATCHER
from tokenroom_protocol.text import printable, shorten

_GROUPS_AGE_S = 3
_WORKING_CORES = 0.05
_MOST_KNOWN = 1024
_NAME_CHARS = 40
_DESKTOP = re.compile(
    r"x|xorg(\.bin)?|xwayland|gnome-.*|mutter.*|kwin.*|plasmashell|kscreenlocker.*|cinnamon|xfwm4"
    r"|marco|picom|compiz|sway|hyprland|niri|weston|wayfire|labwc|cosmic-.*|sddm.*|xdg-desktop-.*"
    r"|firefox.*|librewolf|zen(-bin)?|rdd process|gpu process|chrome|chromium.*|brave|msedge|opera"
    r"|vivaldi.*|webkit.*|steam|steamwebhelper|mpv|vlc|totem|kitty|alacritty|ghostty|wezterm.*"
)
_CHROMIUM = "--type=gpu-process"  # in every browser and app that is made of it


class Kind(enum.Enum):
    THIS_BOX = enum.auto()
    OTHER_BOX = enum.auto()
    DESKTOP = enum.auto()
    PROGRAM = enum.auto()


@dataclass(frozen=True)
class Owner:
    kind: Kind
    name: str = ""


class ProcessKinds:
    def __init__(self) -> None:
        self._known: dict[tuple[int, float], Kind] = {}
        """By id and start time. An engine that is ending has lost its watcher, but is ours."""
        self._groups: set[int] = set()
        self._groups_at = -math.inf
        self._cpu_s: dict[int, float] = {}
        self._cpu_at = -math.inf

    def owner_of(self, pid: int) -> Owner | None:
        """Return None for a process that has ended. The driver's samples outlast it."""
        try:
            group = os.getpgid(pid)
        except (OSError, OverflowError):
            return None
        try:
            process = psutil.Process(pid)
            key, name = (pid, process.create_time()), process.name()
            if key not in self._known:
                self._groups_at = -math.inf
                if len(self._known) >= _MOST_KNOWN:
                    self._known.clear()
                self._known[key] = self._kind_of(process, group)
        except psutil.Error:  # /proc may hide other users' processes
            return Owner(Kind.PROGRAM)
        return Owner(self._known[key], shorten(printable(_as_text(name)), _NAME_CHARS))

    def is_another_box_working(self) -> bool:
        """An engine keeps a core busy while it drives a GPU. Without two looks, say that it may."""
        before, since, now = self._cpu_s, self._cpu_at, time.monotonic()
        groups = [group for group in self._guarded_groups() if not _is_our_child(group)]
        self._cpu_s, self._cpu_at = {group: _cpu_seconds(group) for group in groups}, now
        return any(
            group not in before
            or now - since > _GROUPS_AGE_S
            or abs(cpu_s - before[group]) > _WORKING_CORES * (now - since)
            for group, cpu_s in self._cpu_s.items()
        )

    def _kind_of(self, process: psutil.Process, group: int) -> Kind:
        if group in self._guarded_groups():
            return Kind.THIS_BOX if _is_our_child(group) else Kind.OTHER_BOX
        name = process.name().lower().removeprefix(".").removesuffix("-wrapped")  # as on NixOS
        is_desktop = _DESKTOP.fullmatch(name) or _CHROMIUM in " ".join(process.cmdline())
        return Kind.DESKTOP if is_desktop else Kind.PROGRAM

    def _guarded_groups(self) -> set[int]:
        if time.monotonic() - self._groups_at > _GROUPS_AGE_S:
            self._groups, self._groups_at = set(), time.monotonic()
            for pid in psutil.pids():
                with contextlib.suppress(psutil.Error, OSError):
                    words = psutil.Process(pid).cmdline()
                    if words[:2] == ["/bin/sh", "-c"] and WATCHER in "".join(words[2:3]):
                        self._groups.add(os.getpgid(pid))
        return self._groups


def _as_text(name: str) -> str:
    """A name is any bytes, and JSON takes no stray ones."""
    return os.fsencode(name).decode(errors="replace")


def _is_our_child(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).ppid() == os.getpid()
    return False


def _cpu_seconds(pid: int) -> float:
    """Count the children too, since the engine may run under a wrapper."""
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        return sum(sum(p.cpu_times()[:2]) for p in [leader, *leader.children(recursive=True)])
    return 0
