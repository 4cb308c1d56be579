import re
import socket
import stat
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tokenroom import Limits, SetupError
from tokenroom_cli.home import hosted_room
from tokenroom_cli.settings import Settings
from tokenroom_common.hostnames import is_local
from tokenroom_common.setting_sources import SettingValue, variable_name
from tokenroom_common.settings import RoomSettings

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home" / "config.toml"


def test_flags_beat_the_environment_then_dotenv_then_the_config(config, monkeypatch):
    config.write_text('node = "config"\n[limits]\nattempts = 5\ndeadline_s = 5')
    assert Settings.load().node == "config"
    Path(".env").write_text("TOKENROOM_NODE=dotenv\nTOKENROOM_LIMIT_ATTEMPTS=7")
    assert Settings.load().node == "dotenv"
    monkeypatch.setenv("TOKENROOM_NODE", "environment")
    assert Settings.load().node == "environment"
    settings = Settings.load({"node": SettingValue("flag", "--node")})
    assert (settings.node, settings.limits.attempts, settings.limits.deadline_s) == ("flag", 7, 5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_just_work(config, encoding, newline):
    dotenv = 'RVS_TOKEN = "a$b#c" \n# note\n\nexport RVS_PORT= 9000 \nRVS_TLS=\nOTHER APP\n'
    Path(".env").write_text(dotenv, encoding, newline=newline)
    config.write_text('node = " Küche "\n[models]\na.b = "x.gguf"\n', encoding, newline=newline)
    settings = Settings.load()
    assert (settings.token, settings.relay_urls) == ("a$b#c", ["ws://127.0.0.1:9000"])
    assert (settings.node, settings.named_sources) == ("Küche", [("a.b", "x.gguf")])


@pytest.mark.parametrize("line", ["RVS_TOKEN", "export rvs_token SECRET", 'RVS_TOKEN="SECRET'])
def test_only_a_malformed_dotenv_line_of_ours_is_reported(config, caplog, line):
    Path(".env").write_text(f'OTHER APP\nRVS_URL="ws://a:1,\nws://b:1"\n{line}\n')
    with pytest.raises(SetupError, match=r"^Line 4 of \.env should read NAME=value\.$"):
        Settings.load()
    assert not caplog.records


def test_our_names_inside_another_programs_quoted_value_are_only_text(config):
    Path(".env").write_text('NOTE="first\nRVS_TOKEN is elsewhere\nRVS_PORT=1"\nRVS_TOKEN=t\n')
    assert (Settings.load().token, Settings.load().rvs_port) == ("t", None)


@pytest.mark.parametrize(
    ("variables", "urls"),
    [
        ({}, ["ws://127.0.0.1:8444"]),
        ({"RVS_HOST": "hub.example", "RVS_PORT": "443"}, ["wss://hub.example:443"]),
        ({"RVS_HOST": "hub.example", "RVS_TLS": "false"}, ["ws://hub.example:8444"]),
        ({"RVS_HOST": "localhost", "RVS_TLS": "true"}, ["wss://localhost:8444"]),
        ({"RVS_HOST": "::1"}, ["ws://[::1]:8444"]),
        ({"RVS_URL": '"wss://a:1, https://b/x ,"'}, ["wss://a:1", "wss://b/x"]),
    ],
)
def test_relay_addresses(monkeypatch, variables, urls):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Settings.load().relay_urls == urls


def test_a_host_in_the_environment_beats_a_url_in_the_config(config, monkeypatch):
    config.write_text('rvs_url = "wss://old:1"')
    monkeypatch.setenv("RVS_HOST", "new")
    assert Settings.load().relay_urls == ["wss://new:8444"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RVS_PORT", "eighty", "RVS_PORT in the environment: should be a valid integer"),
        ("RVS_URL", "hub:8444", "RVS_URL in the environment: should look like wss://"),
        ("RVS_URL", "ws://hub:99999/?token=SECRET", "RVS_URL"),
        ("RVS_HOST", "wss://hub", "without scheme or port"),
        ("RVS_TOKEN", "SECRET\nmore", "line breaks"),
        ("TOKENROOM_MODELS", "only-a-name", "NAME=SOURCE"),
        ("WRAPPER_APIKEY", "SECRET", "Did you mean WRAPPER_API_KEY"),
        ("RVS_TOKN", "SECRET", "Did you mean RVS_TOKEN"),
        ("TOKENROOM_THREDS", "1", "Did you mean TOKENROOM_THREADS"),
        ("TOKENROOM_LIMIT_DEADLINE_S", "1e14", "less than or equal"),
        ("RVS_URL", "wss://hub#sha256=12", "fingerprint"),
        ("TOKENROOM_LIMIT_DEADLINE_S", "-1", "TOKENROOM_LIMIT_DEADLINE_S"),
        ("TOKENROOM_LIMIT_HEARTBEAT_S", "9", "less than box_silence_s"),
    ],
)
def test_a_bad_setting_is_named_and_its_value_is_not(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=re.escape(message)) as caught:
        Settings.load()
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gatway_port = 1", "Did you mean gateway_port"),
        ("[limits]\natempts = 1", "Did you mean limits.attempts"),
        ("ctx = true", "should be a number"),
        ("node = ", "not valid TOML"),
        ("version = 2", "Upgrade tokenroom"),
    ],
)
def test_a_bad_config_file_says_what_to_do(config, text, message):
    config.write_text(text)
    with pytest.raises(SetupError, match=message):
        Settings.load()


def test_other_programs_variables_are_left_alone(monkeypatch):
    for name in ("TOKENROOM_PORT", "TOKENROOM_SERVICE_HOST", "RVS_DEBUG", "WRAPPER_JAR"):
        monkeypatch.setenv(name, "tcp://x:1")
    assert Settings.load().gateway_port == 8099


def test_a_second_relay_leaves_the_first_ones_address_in_place():
    with socket.create_server(("127.0.0.1", 0)) as first:
        url = f"ws://127.0.0.1:{first.getsockname()[1]}"
        hosted_room.host_room(Settings.load(), url, [])
        hosted_room.host_room(Settings.load(), "ws://127.0.0.1:2", [])
    assert Settings.load().relay_urls == [url]


def test_the_library_leaves_the_commands_settings_alone(config):
    config.write_text('node = "n"\nrvs_token = 1234')
    assert RoomSettings.load().token == "1234"


def test_a_made_token_is_private_kept_and_found_by_clients(tmp_path):
    (token,) = hosted_room.host_room(Settings.load(), f"ws://127.0.0.1:{free_port()}", [])
    assert hosted_room.host_room(Settings.load(), "ws://127.0.0.1:2", []) == [token]
    found = RoomSettings.load()
    assert (found.token, found.relay_urls) == (token, ["ws://127.0.0.1:2"])
    assert len(token) >= 32
    assert token not in repr(found)
    assert stat.S_IMODE((tmp_path / "home" / "room.toml").stat().st_mode) == 0o600


def test_a_given_token_is_never_written_down(tmp_path, monkeypatch):
    monkeypatch.setenv("RVS_TOKEN", "one, two")
    assert hosted_room.host_room(Settings.load(), "ws://127.0.0.1:1", []) == ["one", "two"]
    assert "one" not in (tmp_path / "home" / "room.toml").read_text()


def test_only_remote_hosts_may_go_through_a_proxy():
    assert all(map(is_local, ["127.0.0.1", "::1", "localhost", "192.168.1.9", "relay", "a.local"]))
    assert not any(map(is_local, ["hub.example.org", "8.8.8.8"]))


def test_every_setting_and_limit_is_documented():
    text = (DOCS / "settings.md").read_text()
    names = [variable_name(name) for name in Settings.model_fields if name != "limits"]
    assert [name for name in [*names, *Limits.model_fields] if f"`{name}`" not in text] == []
