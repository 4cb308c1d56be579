"""Which LM Studio stands behind a LiteLLM route, and which key the box's settings give it."""

import pytest

from tests.support.litellm import deployment
from tokenroom_boxagent.attached.spec import parse_engines
from tokenroom_boxagent.engines.base import Location
from tokenroom_boxagent.engines.litellm_routes import read_routes
from tokenroom_protocol.errors import SetupError


def routes_of(*deployments, named="127.0.0.1:1234", litellm_host="127.0.0.1"):
    (spec,) = parse_engines([f"litellm?lmstudio={named}"], None)
    return read_routes(list(deployments), litellm_host, [s.address for s in spec.studios])


@pytest.mark.parametrize(
    ("api_base", "named", "litellm_host"),
    [
        ("http://localhost:1234/v1/", "127.0.0.1:1234", "127.0.0.1"),
        ("http://[::1]:1234", "http://LOCALHOST:1234/v1", "localhost"),
        ("HTTP://Studio.LAN:1234/v1", "studio.lan:1234", "127.0.0.1"),
        ("https://studio.lan/llm/v1", "https://studio.lan:443/llm", "127.0.0.1"),
        ("http://user:secret@127.0.0.1:1234/v1", "127.0.0.1:1234", "127.0.0.1"),
        ("http://host.docker.internal:1234/v1", "127.0.0.1:1234", "127.0.0.1"),
        ("http://localhost:1234/v1", "proxy.lan:1234", "proxy.lan"),
    ],
)
def test_spellings_of_one_address_match(api_base, named, litellm_host):
    routes = routes_of(
        deployment("r", "openai/m", api_base), named=named, litellm_host=litellm_host
    )
    assert list(routes.locations) == ["r"]


def test_loopback_on_another_machines_litellm_is_not_this_machine():
    route = deployment("r", "openai/m", "http://localhost:1234/v1")
    assert (
        "lmstudio=http://proxy.lan:1234 "
        in routes_of(route, litellm_host="proxy.lan").obstacles["r"]
    )


@pytest.mark.parametrize(
    ("api_base", "why"),
    [
        ("http://127.0.0.1:1235/v1", "do not name"),
        ("http://127.0.0.1:1234/other/v1", "do not name"),
        ("http://127.0.0.1:1234@studio.lan/v1", "at studio.lan:80,"),
        ("http://user:secret@studio.lan:1234/v1?key=secret", "at studio.lan:1234,"),
        *((bad, "`api_base`") for bad in (None, 7, "", "http://[", "http://a:b", "file:///x")),
    ],
)
def test_any_other_address_is_an_obstacle(api_base, why):
    routes = routes_of(deployment("r", "openai/m", api_base))
    assert routes.locations == {}
    assert why in routes.obstacles["r"]
    assert "secret" not in routes.obstacles["r"]


@pytest.mark.parametrize(
    ("model", "provider", "sent"),
    [
        ("lm_studio/qwen/qwen3-8b", None, "qwen/qwen3-8b"),
        ("openai/openai/gpt-oss-20b", None, "openai/gpt-oss-20b"),
        ("openai/gpt-oss-20b", "lm_studio", "openai/gpt-oss-20b"),
        ("lm_studio/m", "lm_studio", "m"),
    ],
)
def test_only_the_providers_prefix_is_dropped(model, provider, sent):
    route = deployment("r", model, "http://127.0.0.1:1234/v1", custom_llm_provider=provider)
    assert routes_of(route).locations == {"r": Location("127.0.0.1:1234", sent)}


def test_several_deployments_can_be_pinned_only_if_they_are_one_model():
    first = deployment("r", "openai/m", "http://127.0.0.1:1234/v1")
    assert routes_of(first, deployment("r", "lm_studio/m", "http://localhost:1234")).locations
    for model, port in (("openai/n", 1234), ("openai/m", 1235)):
        routes = routes_of(first, deployment("r", model, f"http://127.0.0.1:{port}/v1"))
        assert "several deployments" in routes.obstacles["r"]


def test_entries_of_another_shape_are_passed_over():
    routes = routes_of(None, "r", {"model_name": 1, "model_info": {"runtime": "lm-studio"}})
    assert (routes.locations, routes.obstacles) == ({}, {})


@pytest.mark.parametrize(
    ("litellm", "direct", "key"),
    [
        ("", "", None),
        ("&lmstudio_key_env=STUDIO", "", "studio"),
        ("", "?key_env=STUDIO", "studio"),
        ("&key_env=PROXY", "", "shared"),
    ],
)
def test_an_lm_studio_that_is_also_attached_never_gets_litellms_key(
    litellm, direct, key, monkeypatch
):
    monkeypatch.setenv("STUDIO", "studio")
    monkeypatch.setenv("PROXY", "proxy")
    texts = [f"lmstudio{direct}", f"litellm?lmstudio=localhost:1234{litellm}"]
    attached, proxy = parse_engines(texts, "shared")
    assert attached.api_key == proxy.studios[0].api_key == key


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ("lmstudio=", "should look like"),
        ("lmstudio=http://user:secret@127.0.0.1:1234", "with no key in it"),
        ("lmstudio=localhost:4000", "LiteLLM's own address"),
        ("lmstudio_key_env=PATH", "needs lmstudio="),
        ("lmstudio=localhost:1234&lmstudio_key_env=UNSET_KEY", "holds no key"),
        ("lmstudio=localhost:1234&lmstudio_key_env=TOKENROOM_ENGINE_API_KEY", "a key of its own"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, why):
    with pytest.raises(SetupError, match=why):
        parse_engines([f"litellm?{options}"], "shared")
