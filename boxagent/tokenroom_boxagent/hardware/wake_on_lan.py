"""Finds out whether a network card is set to wake this machine for a magic packet."""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

from tokenroom_boxagent.system.tools import output_of

SYS_NET = Path("/sys/class/net")


class Verdict(NamedTuple):
    will_wake: bool | None
    """None if the system does not say."""
    text: str


def check(card: str) -> Verdict:
    return _on_mac() if sys.platform == "darwin" else _on_linux(card)


def _on_mac() -> Verdict:
    if found := re.search(r"^\s*womp\s+(\d)", output_of("pmset", "-g"), re.M):
        if found[1] == "1":
            return Verdict(True, "Wake for network access is on.")
        return Verdict(False, "Wake for network access is off. Run `sudo pmset -a womp 1`.")
    return Verdict(None, "pmset does not say whether this Mac wakes for network access.")


def _on_linux(card: str) -> Verdict:
    if (SYS_NET / card / "wireless").exists():
        return Verdict(None, f"{card} is Wi-Fi, which seldom wakes a machine. Use a cable.")
    turn_on = f"Run `sudo ethtool -s {card} wol g` at each boot, and allow it in the BIOS."
    modes = dict(re.findall(r"^\s*(Supports )?Wake-on: (\w+)", output_of("ethtool", card), re.M))
    if "g" in modes.get("", ""):
        return Verdict(True, f"{card} wakes for a magic packet, if the BIOS allows it.")
    if "g" in modes.get("Supports ", ""):
        return Verdict(False, f"{card} has Wake-on-LAN turned off. {turn_on}")
    if modes:
        return Verdict(False, f"{card} cannot wake this machine. Use another network card.")
    with contextlib.suppress(OSError):  # only root may ask ethtool, but anyone may read this
        if (SYS_NET / card / "device/power/wakeup").read_text().strip() == "disabled":
            return Verdict(False, f"{card} may not wake this machine. {turn_on}")
    return Verdict(None, f"`sudo ethtool {card}` should show `Wake-on: g`. {turn_on}")
