"""A mistake at the command line gets one line that names the cause and the fix."""

import socket

import pytest

from tests.support.ports import free_port


def only_line(done):
    assert done.returncode in (1, 2)
    (line,) = [line for line in done.stderr.splitlines() if "_listening" not in line]
    return line


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        ("bridge", {}, "Set RVS_TOKEN"),
        ("bridge --policy random", {}, "--policy: should be 'least-in-flight'"),
        ("bridge --timeout 0", {}, "--timeout: should be greater than 0"),
        ("relay", {"RVS_PORT": "x"}, "RVS_PORT in the environment"),
        ("relay --port 70000", {}, "--port"),
        ("relay --tls-cert no.pem", {}, "--tls-key"),
        ("relay --tls-cert no.pem --tls-key no.pem", {}, "no such file"),
        ("up --host 0.0.0.0", {}, "WRAPPER_API_KEY"),
        ("up --port 0 --engine ftp://x", {}, "http://127.0.0.1:8080"),
        ("up --model qwen", {}, "NAME=SOURCE"),
        ("up --port 0 --model a=missing.gguf", {}, "There is no file"),
        ("models", {"RVS_TOKEN": "t", "RVS_PORT": free_port()}, "connection refused"),
    ],
)
def test_a_bad_setting(commands, arguments, environment, words):
    assert words in only_line(commands.run(*arguments.split(), **environment))


@pytest.mark.parametrize(
    "arguments",
    ["relay --port", "gateway --port", "box --port", "up --no-box --port 0 --relay-port"],
)
def test_a_busy_port(commands, arguments):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = only_line(commands.run(*arguments.split(), port, RVS_TOKEN="t"))
    assert f"{port}: the port is in use" in line
    assert line.endswith(f"{arguments.split()[-1]}.")


@pytest.mark.slow
async def test_a_wrong_token(commands):
    url = await commands.start("relay", "--port", 0, RVS_TOKEN="right").url("relay")
    for arguments in ("bridge", "gateway --port 0", "box --port 0", "models", "chat hi"):
        line = only_line(commands.run(*arguments.split(), RVS_TOKEN="wrong"))
        assert line == f"tokenroom: The relay at {url} refused the token. Check RVS_TOKEN."
