"""The table of fallbacks, and the engines that a vendor hosts, as the operator writes them."""

import os

import pytest

from tokenroom import SetupError
from tokenroom_boxagent.attached.spec import hide_vendor_keys, parse_engines
from tokenroom_boxagent.builds.build import environment
from tokenroom_boxagent.engines.vendors import VENDORS
from tokenroom_cli.service.variables import from_shell
from tokenroom_cli.settings import Settings


@pytest.fixture(autouse=True)
def vendor_keys(monkeypatch):
    for vendor in VENDORS.values():
        monkeypatch.setenv(vendor.key_variable, f"key of {vendor.key}")


def test_fallbacks_are_read_from_a_table_or_a_variable_and_through_aliases(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    config = '[aliases]\nnick = "tiny"\n[fallbacks]\nqwen2.5 = "small"\nsmall = "nick"\n'
    (tmp_path / "home/config.toml").write_text(config)
    assert Settings.load().model_aliases.fallbacks == {"qwen2.5": "small", "small": "tiny"}
    monkeypatch.setenv("TOKENROOM_FALLBACKS", ' nick = "b" , b=c,')
    assert Settings.load().model_aliases.fallbacks == {"tiny": "b", "b": "c"}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("a=a", "a would fall back to itself, by a=a. Remove a=a"),
        ("x=a,a=b,b=c,c=a", "c would fall back to itself, by c=a, a=b, b=c. Remove c=a"),
        ("a=b,b=nick", r"b=nick \(where nick means a\), a=b. Remove b=nick"),
        ("a=b,nick=c", "a has two fallbacks.*make a chain: a=b,b=c"),
        *((text, "MODEL=FALLBACK") for text in ("a", "a=", "a=b=c", "a=b,c", "a=b;b=c", "a=['b']")),
        ("*=b", "no patterns"),
    ],
)
def test_a_table_that_is_unclear_or_circular_is_refused(monkeypatch, text, advice):
    monkeypatch.setenv("TOKENROOM_ALIASES", "nick=a")
    monkeypatch.setenv("TOKENROOM_FALLBACKS", text)
    with pytest.raises(SetupError, match=f"TOKENROOM_FALLBACKS.*{advice}"):
        Settings.load()


@pytest.mark.parametrize("vendor", VENDORS.values(), ids=VENDORS)
def test_a_vendor_needs_only_its_usual_key_and_the_models(vendor, monkeypatch):
    texts = [f"{vendor.key}?model=a,b&model=c", f"{vendor.url}/?model=a", "ollama"]
    short, by_url, local = parse_engines(texts, "shared")
    assert (short.url + short.prefix, short.models) == (vendor.url, ("a", "b", "c"))
    assert (short.vendor, by_url.vendor, local.vendor) == (vendor, vendor, None)
    assert (short.api_key, local.api_key) == (f"key of {vendor.key}", "shared")
    assert parse_engines(texts[1:2], None)[0].api_key == short.api_key
    assert short.api_key not in repr(short)
    with pytest.raises(SetupError, match=rf"--engine '{vendor.key}\?model=NAME'"):
        parse_engines([vendor.key], None)
    monkeypatch.delenv(vendor.key_variable)
    with pytest.raises(SetupError, match=f"Export {vendor.key_variable}"):
        parse_engines(texts[:1], "shared")


def test_a_key_goes_only_where_it_was_meant_for():
    def key_for(*texts):
        return parse_engines(list(texts), "shared")[0].api_key

    url = "https://api.openai.com/v1?model=m"
    assert key_for(url) == key_for(url, "ollama") == "shared"  # as in the first release
    assert key_for("openai?model=m&key_env=TOKENROOM_ENGINE_API_KEY") == "shared"
    assert key_for("openai?model=m") == "key of openai"
    for other in (url.replace("https", "http"), url.replace(".com", ".com.example.org")):
        assert parse_engines([other], None)[0].api_key is None


def test_a_vendors_key_is_a_services_secret_and_no_child_inherits_it(tmp_path):
    settings = Settings(home=tmp_path, engines=["anthropic?model=m"])
    public, secret = from_shell(settings)
    assert secret["ANTHROPIC_API_KEY"] == "key of anthropic"
    assert "ANTHROPIC_API_KEY" not in public
    assert "OPENAI_API_KEY" not in public | secret
    hide_vendor_keys(parse_engines(settings.engines, None))
    assert "ANTHROPIC_API_KEY" not in {*os.environ, *environment({})}
