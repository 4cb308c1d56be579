"""The release's Python API, commands, settings and routes are all still there.

Each list of what must be there is read from the installed release.
"""

import json
import re

import pytest
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engine import chunk, ending
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.versions import losses

pytestmark = pytest.mark.slow

READS_SETTINGS = ["keys", "list"]  # it checks every setting, and connects to nothing
MODEL_OPTIONS = {"embedding": False, "pooling": "cls", "thinking": "on"}
MODEL_OPTIONS |= {"sampling": {"top_k": 5}, "thinking_sampling": {"top_p": 0.5}}
MODEL_OPTIONS |= {"optional_tools": True, "opens_thinking": True}
# A good value for each setting that has no default to try.
VALUES = {
    "rvs_url": ["ws://127.0.0.1:1", "wss://127.0.0.1:2#sha256=" + "a" * 64],
    "rvs_host": "127.0.0.1",
    "rvs_port": 1,
    "rvs_tls": False,
    "rvs_token": ["one", "two"],
    "rvs_ca_file": "ca.pem",
    "cache": "cache",
    "relay_names": ["hub.example.org", "192.0.2.1"],
    "nats": ["nats://127.0.0.1:1"],
    "tls_cert": "cert.pem",
    "tls_key": "key.pem",
    "node": "cellar",
    "models": {"one": "one.gguf", "two": "hf:org/repo:Q4_K_M"},
    "model_options": {"one": MODEL_OPTIONS},
    "engines": ["http://127.0.0.1:1?capacity=2"],
    "engine_api_key": "secret",
    "llama_server": "llama-server",
    "ctx": 512,
    "slots": 2,
    "threads": 1,
    "cpu_cards": 0,
    "model_dir": "models",
    "operator_keys": ["k" * 43],
    "box_port": 0,
    "wrapper_api_key": "secret",
    "allowed_hosts": ["llm.example.org"],
    "allowed_origins": ["https://example.org"],
    "default_model": "one",
    "aliases": {"gpt-4o": "one"},
    "prices": {"one*": "0.2/0.6"},
    "channels": {"phone": "json://127.0.0.1:1/"},
}


@pytest.fixture
async def release(old):
    return await old.run_program("describe_release.py")


async def try_commands(version, commands):
    return await version.run_program("try_commands.py", stdin=json.dumps(commands))


def as_variable(name, value):
    """Write a value of config.toml as its variable takes it."""
    if name == "model_options":
        return json.dumps(value)
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return ",".join(value) if isinstance(value, list) else str(value)


@pytest.fixture
async def start_cluster(start_engine, tmp_path):
    engine, embedder = await start_engine(), await start_engine(models=["e"], embedding=True)
    call = {"index": 0, "id": "call", "function": {"name": "add", "arguments": '{"a": 1}'}}
    overflow = {"message": "too long", "n_prompt_tokens": 5000, "n_ctx": 4096}
    engine.scripts = {
        "think": chunk(reasoning_content="hm") + chunk(content="so") + ending(),
        "call": chunk(tool_calls=[call]) + ending("tool_calls"),
        "overflow": (400, {"error": overflow}),
        "fail": (500, {"error": {"message": "out of luck"}}),
    }

    async def start(version, name):
        """Run `up` with the chat model `m` and the embedding model `e`, in a home of its own."""
        engines = ("--engine", engine.url, "--engine", embedder.url)
        up = version.start("up", "--node", "cellar", *engines, TOKENROOM_HOME=tmp_path / name)
        await up.says("tokenroom is ready")
        return up

    start.engine = engine
    return start


async def test_every_exported_class_keeps_its_methods_and_fields(old, new):
    before, after = [await version.run_program("describe_api.py") for version in (old, new)]
    assert before["Client"]["members"]["chat"]["required"] == "self messages options"
    # A longer wait refuses nothing that worked. A line that stalls for 4 s needs it.
    assert losses(before, after) == ["/Limits/fields/write_stall_s was '10', and is '20'"]


def with_cards_named_by_model(results):
    """In both versions, the engine that answers first gets the plain name, so names can swap."""
    models = {model["cards"][0]["gpu"]: model["model"] for model in results["sync"]["models"]}
    plain, with_address = sorted(models)
    assert plain == "llamacpp"
    assert re.fullmatch(r"llamacpp@127\.0\.0\.1:\d+", with_address)
    text = json.dumps(results)
    for gpu, model in models.items():
        text = text.replace(f'"gpu": "{gpu}"', f'"gpu": "the card of {model}"')
    return json.loads(text)


async def test_a_program_for_the_release_gets_the_same_results(old, new, start_cluster, tmp_path):
    seen = {}
    for name, version in (("old", old), ("new", new)):
        await start_cluster(version, name)
        results = await version.run_program("use_api.py", TOKENROOM_HOME=tmp_path / name)
        results = with_cards_named_by_model(results)
        seen[name] = {"results": results, "engine's requests": start_cluster.engine.requests}
        start_cluster.engine.requests = []
    assert seen["old"]["results"]["sync"]["chat"]["content"] == "every option"
    assert losses(seen["old"], seen["new"]) == []


def pop_newly_required(before, after, words="tokenroom"):
    """List what a command now requires, and did not. To require less is no loss."""
    needed = set(after.pop("required")) - set(before.pop("required"))
    found = [f"{words} {name}" for name in sorted(needed)]
    for name in before["commands"].keys() & after["commands"].keys():
        both = before["commands"][name], after["commands"][name]
        found += pop_newly_required(*both, f"{words} {name}")
    return found


async def test_every_command_keeps_its_arguments_and_flags(old, new):
    before, after = [await version.run_program("describe_commands.py") for version in (old, new)]
    assert {"-m", "--no-stream"} < before["commands"]["chat"]["flags"].keys()
    assert pop_newly_required(before, after) == []
    assert losses(before, after) == []


async def test_every_choice_of_a_flag_is_accepted(old, new, release):
    load = ["load", "name", "source"]
    lines = [[*load, "--sampling", f"{name}=1"] for name in release["sampling"]]
    for command, fields, name in (
        (["bridge"], "settings", "policy"),
        (["bridge"], "settings", "log_format"),
        (load, "model_options", "pooling"),
        (load, "model_options", "thinking"),
    ):
        choices = release[fields][name]["choices"]
        assert choices
        lines += [[*command, "--" + name.replace("_", "-"), choice] for choice in choices]
    lines += [[*load, "--thinking", switch] for switch in ("on", "off")]
    lines += [["bridge", "--timeout", "0.5"], ["chat", "--temperature", "0.5", "hi"]]
    # There is no token, so a command that has accepted its flags stops before it connects.
    relay = {"RVS_URL": f"ws://127.0.0.1:{free_port()}"}
    for version in (old, new):
        outcomes = await try_commands(version, [[line, relay] for line in lines])
        for line, (code, errors) in zip(lines, outcomes, strict=True):
            assert (code, "RVS_TOKEN" in errors) == (2, True), (line, errors)


async def test_every_setting_and_limit_is_accepted(old, new, release, tmp_path):
    settings, limits = release["settings"], release["limits"]
    assert MODEL_OPTIONS.keys() == release["model_options"].keys()
    del settings["home"]  # it is only a variable, and every test here sets it
    values = {name: VALUES.get(name, facts["default"]) for name, facts in settings.items()}
    assert [name for name, value in values.items() if value in (None, [], {})] == []
    config = values | {"version": 1, "limits": {name: f["default"] for name, f in limits.items()}}
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "config.toml").write_text(tomli_w.dumps(config))

    variables = {settings[n]["variable"]: as_variable(n, value) for n, value in values.items()}
    variables |= {facts["variable"]: str(facts["default"]) for facts in limits.values()}
    environments = [{"TOKENROOM_HOME": str(tmp_path / "full")}, variables]
    environments += [{f["variable"]: choice} for f in settings.values() for choice in f["choices"]]
    for version in (old, new):
        outcomes = await try_commands(version, [[READS_SETTINGS, e] for e in environments])
        assert outcomes == [[0, ""]] * len(environments)


async def test_every_variable_is_read(old, new, release):
    """An unknown variable is ignored, so only a refusal that names one shows that it is read."""
    environments = {}
    for facts in [*release["settings"].values(), *release["limits"].values()]:
        name = facts["variable"]
        # Any text is a path, but a misspelt name gets the right one suggested.
        environments[name] = {f"{name}X": "path"} if facts["is_path"] else {name: "bad\x01value"}
    for version in (old, new):
        outcomes = await try_commands(version, [[READS_SETTINGS, e] for e in environments.values()])
        for name, (code, errors) in zip(environments, outcomes, strict=True):
            assert (code, name in re.findall(r"\w+", errors)) == (2, True), (name, errors)


def outline(value):
    """Reduce a JSON value to its keys and types, since ids, times and messages differ."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list):
        return {"first": outline(value[0])} if value else {}
    return "number" if type(value) in (int, float) else type(value).__name__


async def call_route(http, url, method, path):
    """Send a request that suits every route, and return the outline of the answer."""
    if path.startswith("/console/static/"):
        async with http.get(url) as page:
            path = re.search(r"/console/static/[\w.-]+\.css", await page.text())[0]
    body = {"model": "e" if "embed" in path else "m", "stream": False, "max_tokens": 9}
    body |= {"messages": user("hi"), "input": "hi", "prompt": "hi"}
    request = {"headers": {"Origin": url}} | ({"json": body} if method == "POST" else {})
    async with http.request(method, url + re.sub("{.*}", "m", path), **request) as response:
        answer = {"status": response.status, "type": response.content_type}
        answer["headers"] = {name.lower(): True for name in response.headers}
        text = await response.text()
    if text and path == "/metrics":
        answer["metrics"] = {
            family.name: family.type for family in text_string_to_metric_families(text)
        }
    # The JSON under /console/ is only for the pages, which come from the same server.
    elif text and answer["type"] == "application/json" and not path.startswith("/console/"):
        answer["body"] = outline(json.loads(text))
    return answer


async def test_every_route_answers_in_the_same_form(old, new, release, start_cluster, http):
    answers = {"old": {}, "new": {}}
    for name, version in (("old", old), ("new", new)):
        up = await start_cluster(version, name)
        for role, routes in release["routes"].items():
            url = await up.url(role)
            for method, path in routes:
                answers[name][f"{role} {method} {path}"] = await call_route(http, url, method, path)
    assert answers["old"]["gateway POST /v1/chat/completions"]["status"] == 200
    assert [route for route, answer in answers["old"].items() if answer["status"] == 404] == []
    assert losses(answers["old"], answers["new"]) == []
