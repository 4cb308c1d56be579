"""The machine's side of sleeping: its command, its use, and its network card."""

import errno
import sys
from types import SimpleNamespace

import psutil
import pytest

from tokenroom_boxagent.hardware import machine_use, wake_on_lan
from tokenroom_boxagent.rest.sleep import obstacle_in
from tokenroom_boxagent.system import suspend
from tokenroom_common import lan
from tokenroom_protocol.commands import Device
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.messages import WakeOffer


def clock(*answers):
    answers = iter(answers)
    return SimpleNamespace(has_slept=lambda: next(answers, False))


async def test_a_suspend_is_over_only_when_the_kernel_says_so(monkeypatch):
    monkeypatch.setattr(suspend, "_STALL_S", 900)
    assert await suspend.suspend(["true"], clock(*[False] * 5, True), lambda: False, 900) is True
    assert await suspend.suspend(["true"], clock(), lambda: True, 900) is False
    with pytest.raises(SetupError, match="true ran, but the machine did not sleep"):
        await suspend.suspend(["true"], clock(), lambda: False, 0.1)
    denied = ["sh", "-c", "echo Access denied >&2; exit 4"]
    with pytest.raises(SetupError, match=r"code 4: 'Access denied'.*TOKENROOM_SLEEP_COMMAND"):
        await suspend.suspend(denied, clock(), lambda: False, 900)


def test_the_clock_sees_a_suspend_once(monkeypatch):
    real, watch = suspend._suspended_s, suspend.SuspendClock()
    assert not watch.has_slept()
    monkeypatch.setattr(suspend, "_suspended_s", lambda: real() + 3)
    assert [watch.has_slept(), watch.has_slept()] == [True, False]


@pytest.mark.parametrize(("own", "said"), [("no-such-tool now", "no-such-tool"), ("a 'b", "quot")])
def test_a_command_that_cannot_run_is_refused_at_the_start(own, said):
    with pytest.raises(SetupError, match=f"{said}.*|TOKENROOM_SLEEP_COMMAND.*{said}"):
        suspend.sleep_command(own)


def test_a_box_stays_awake_for_a_sleeper_that_nobody_else_could_wake():
    assert "'pc'" in obstacle_in([WakeOffer(keeps=["other"])], ["pc"])
    assert obstacle_in([WakeOffer(keeps=[]), WakeOffer(keeps=["pc"])], ["pc"]) is None


DESKTOP = "Type=wayland\nClass=user\nActive=yes\nIdleHint={}\n"
OTHER_SESSIONS = "Type=tty\nClass=user\nActive=yes\nIdleHint=no\n\n" + DESKTOP.format("no").replace(
    "user", "greeter"
)


@pytest.mark.parametrize(
    ("change", "use"),
    [
        ({}, None),
        ({"idle": "no"}, "desktop"),
        ({"typed_at": 1}, "terminal"),
        ({"cpu_s": 10**6}, "CPU"),
        ({"gpu": 80}, "GPU"),
        ({"system": "darwin", "idle_ns": 0}, "desktop"),
        ({"system": "darwin", "idle_ns": 10**15}, None),
    ],
)
def test_what_counts_as_use(monkeypatch, change, use):
    now = {"idle": "yes", "typed_at": 5, "cpu_s": 0, "gpu": 3, "system": "linux"}

    def output_of(tool, action, *_):
        if tool == "ioreg":
            return f'  |   "HIDIdleTime" = {now["idle_ns"]}\n'
        listed = " 3 1000 ann seat0 tty2\nc1 120 gdm seat0 tty1\n"
        described = f"{OTHER_SESSIONS}\n{DESKTOP.format(now['idle'])}"
        return listed if action == "list-sessions" else described

    monkeypatch.setattr(machine_use, "output_of", output_of)
    monkeypatch.setattr(machine_use, "_terminal_times", lambda: {"pts/0": now["typed_at"]})
    monkeypatch.setattr(machine_use, "_busy_cpu_seconds", lambda: now["cpu_s"])
    watch = machine_use.MachineUse(50)
    now |= change
    monkeypatch.setattr(machine_use, "sys", SimpleNamespace(platform=now["system"]))
    found = watch.read([Device(id="0", kind="nvidia", name="", load_percent=now["gpu"])])
    assert use in found if use else found is None


@pytest.mark.skipif(sys.platform != "linux", reason="asks ethtool and sysfs")
@pytest.mark.parametrize(
    ("ethtool", "files", "will_wake", "said"),
    [
        ("\tSupports Wake-on: pumbg\n\tWake-on: g\n", {}, True, "magic packet"),
        ("\tSupports Wake-on: pumbg\n\tWake-on: d\n", {}, False, "ethtool -s eth0 wol g"),
        ("\tSupports Wake-on: d\n\tWake-on: d\n", {}, False, "cannot wake"),
        ("", {"device/power/wakeup": "disabled\n"}, False, "wol g"),
        ("", {"device/power/wakeup": "enabled\n"}, None, "sudo ethtool eth0"),
        ("", {"wireless": ""}, None, "Wi-Fi"),
    ],
)
def test_whether_a_network_card_will_wake(monkeypatch, tmp_path, ethtool, files, will_wake, said):
    monkeypatch.setattr(wake_on_lan, "output_of", lambda *_: ethtool)
    monkeypatch.setattr(wake_on_lan, "SYS_NET", tmp_path)
    for name, text in files.items():
        (path := tmp_path / "eth0" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    verdict = wake_on_lan.check("eth0")
    assert verdict.will_wake is will_wake and said in verdict.text


def test_loopback_vpns_and_lone_addresses_are_no_lan(monkeypatch):
    def addresses(mac, ip, netmask):
        link = [SimpleNamespace(family=psutil.AF_LINK, address=mac)] if mac else []
        return [*link, SimpleNamespace(family=2, address=ip, netmask=netmask)]

    found = {
        "lo": addresses("00:00:00:00:00:00", "127.0.0.1", "255.0.0.0"),
        "tailscale0": addresses(None, "100.64.0.1", "255.192.0.0"),
        "cloud": addresses("02:00:00:00:00:01", "10.0.0.5", "255.255.255.255"),
        "eth0": addresses("02:00:00:00:00:02", "192.168.1.7", "255.255.255.0"),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    (card,) = lan.network_cards()
    assert (card.name, card.broadcast_address, card.mac[-1]) == ("eth0", "192.168.1.255", 2)
    assert lan.is_this_machine("localhost")


def test_a_system_that_hides_its_network_cards_has_no_lan(monkeypatch):
    def refuse():
        raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")

    monkeypatch.setattr(psutil, "net_if_addrs", refuse)
    assert lan.network_cards() == []
