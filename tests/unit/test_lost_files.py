"""A file that cannot be rebuilt is never quietly replaced when it is empty or damaged."""

import pytest

from tokenroom import SetupError
from tokenroom_boxagent.cards.pins import PinStore
from tokenroom_cli.home import hosted_room
from tokenroom_cli.settings import Settings
from tokenroom_common import storage
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.keys import KeyStore

URL = "ws://127.0.0.1:1"


def host_room():
    return hosted_room.host_room(Settings.load(), URL, [])


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.mark.parametrize("damage", [b"", b"\n", bytes(200), b"version = 1\nrvs" + bytes(9)])
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("room.toml", lambda _: host_room()),
        ("joined.toml", lambda _: Settings.load()),
        ("operator.toml", lambda _: host_room()),
        ("pins.toml", lambda home: PinStore(home / "pins.toml")),
        ("keys.toml", KeyStore),
    ],
)
def test_a_lost_file_is_an_error_that_names_the_way_back(home, name, use, damage):
    (home / name).write_bytes(damage)
    with pytest.raises(SetupError, match=f"{name} .*Restore it"):
        use(home)
    assert (home / name).read_bytes() == damage


@pytest.mark.parametrize("name", ["room.toml", "joined.toml", "operator.toml"])
def test_a_file_that_holds_only_its_version_has_lost_its_secret(home, name):
    (home / name).write_text("version = 1\n")
    with pytest.raises(SetupError, match=f"{name} .*Restore it"):
        host_room()


def test_a_room_file_cut_anywhere_gives_no_new_token_until_it_is_deleted(home):
    token, path = host_room(), home / "room.toml"
    whole = path.read_text().rstrip()
    for length in range(len(whole)):
        path.write_text(whole[:length])
        with pytest.raises(SetupError, match=r"room\.toml"):
            host_room()
    path.unlink()
    assert host_room() != token


def test_a_room_that_was_given_its_token_needs_none_in_the_file(home, monkeypatch):
    storage.write_toml(home / "room.toml", 1, {"rvs_url": [URL], "public_urls": []})
    assert Settings.load().relay_urls == [URL]
    monkeypatch.setenv("RVS_TOKEN", "given")
    assert host_room() == host_room() == ["given"]
    monkeypatch.delenv("RVS_TOKEN")
    assert host_room() == host_room() != ["given"]


def test_giving_the_token_is_a_way_back_that_does_not_hide_the_loss(home, monkeypatch):
    (home / "room.toml").touch()
    monkeypatch.setenv("RVS_TOKEN", "given")
    assert (host_room(), hosted_room.read_room(home)) == (["given"], {})
    monkeypatch.delenv("RVS_TOKEN")
    with pytest.raises(SetupError, match="set RVS_TOKEN"):
        host_room()


def test_a_given_token_does_not_hide_a_lost_operator_key(home, monkeypatch):
    OperatorKey.make().save(home)
    (home / "operator.toml").write_text("")
    monkeypatch.setenv("RVS_TOKEN", "given")
    with pytest.raises(SetupError, match=r"operator\.toml is empty"):
        host_room()


def test_emptying_the_key_file_of_a_running_gateway_revokes_every_key(home):
    store = KeyStore(home)
    secret = store.add("a", [], None).encode()
    assert store.find(secret).name == "a"
    store.path.write_text("")
    assert (store.find(secret), store.in_use) == (None, True)
