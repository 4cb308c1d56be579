"""Parses an --engine, such as `http://host:8000?model=m`. docs/engines.md has the options."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qs, urlsplit

from tokenroom_boxagent.engines.endpoint import KEY_ADVICE, Endpoint, address_of
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.vendors import VENDORS, Vendor, vendor_at
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

_OPTIONS = ("kind", "model", "ctx", "capacity", "key_env", "lmstudio", "lmstudio_key_env")
_SHARED_KEY = "TOKENROOM_ENGINE_API_KEY"
_STUDIO_KEY_ADVICE = "Name its variable with lmstudio_key_env=VARIABLE in LiteLLM's --engine."


@dataclass(frozen=True)
class EngineSpec:
    url: str
    """Without a trailing /v1."""
    prefix: str
    """What stands between `url` and /chat/completions if the engine is of no known kind."""
    kind: str | None = None
    models: tuple[str, ...] = ()
    ctx: int | None = None
    capacity: int | None = None
    api_key: str | None = field(default=None, repr=False)
    other_urls: tuple[str, ...] = ()
    """Where else to look, for a kind that was named alone and has several usual ports."""
    key_variable: str | None = None
    """The variable that `api_key` came from, unless it is the key that engines share."""
    key_advice: str = KEY_ADVICE
    """What the operator is told if the engine refuses the key."""
    studios: tuple["EngineSpec", ...] = ()
    """For LiteLLM: the LM Studios behind it on which the box may load models."""
    may_hold_litellms_key: bool = False
    """It may be an LM Studio, and has the same key as another engine that may be LiteLLM."""

    @classmethod
    def parse(cls, text: str, default_key: str | None = None) -> "EngineSpec":
        location, _, query = text.partition("?")
        options = parse_qs(query, keep_blank_values=True)
        other_ports: tuple[int, ...] = ()
        if (named := ENGINE_KINDS.get(location)) and named.port:
            location, other_ports = f"127.0.0.1:{named.port}", named.other_ports
            options.setdefault("kind", [named.key])
        named_vendor = VENDORS.get(location)
        url = _checked_url(named_vendor.url if named_vendor else location)
        vendor = vendor_at(url)
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise SetupError(
                f"--engine has no option {shorten(unknown[0], 40)!r}. It has {', '.join(_OPTIONS)}."
            )
        kind, variable = (options.get(name, [None])[-1] for name in ("kind", "key_env"))
        if kind is not None and kind not in ENGINE_KINDS:
            raise SetupError(f"The kind of an --engine is one of {', '.join(ENGINE_KINDS)}.")
        api_key = _key_in(variable) if variable and variable != _SHARED_KEY else default_key
        if variable and not api_key:
            raise SetupError("The variable that key_env names in --engine holds no key. Export it.")
        # The shared key is for engines that are given by their address. It may be a local one's.
        if vendor and not variable and (named_vendor or not default_key):
            is_safe = urlsplit(url).scheme == urlsplit(vendor.url).scheme
            variable = vendor.key_variable
            api_key = _key_in(variable) if is_safe else None
        if vendor and f"{url}/v1" == vendor.url:
            url = vendor.url
        listed = " ".join(options.get("model", ()))
        spec = cls(
            url=url.removesuffix("/v1"),
            prefix="" if urlsplit(url).path and not url.endswith("/v1") else "/v1",
            kind=named_vendor.key if named_vendor else kind,
            models=tuple((listed.replace(",", " ") if vendor else listed).split()),
            ctx=_number_option(options, "ctx"),
            capacity=_number_option(options, "capacity"),
            api_key=api_key,
            other_urls=tuple(f"http://127.0.0.1:{port}" for port in other_ports),
            key_variable=variable if variable != _SHARED_KEY else None,
            studios=_studios(options, default_key),
        )
        if any(studio.address == spec.address for studio in spec.studios):
            raise SetupError("`lmstudio` in --engine is LiteLLM's own address. Give LM Studio's.")
        if named_vendor:  # one that is given by its address fails alone, and not the whole box
            spec.check_hosted()
        return spec

    @property
    def vendor(self) -> Vendor | None:
        return vendor_at(self.url)

    def check_hosted(self) -> None:
        """Raise if a vendor's engine lacks its models or its key."""
        vendor = self.vendor
        assert vendor is not None
        faults = []
        if not self.models:  # someone pays for each of these, so the operator must choose them
            faults.append(f"Name the models to share: --engine '{vendor.key}?model=NAME'.")
        if not self.api_key:
            faults.append(
                f"{vendor.title} needs a key. Export {vendor.key_variable}, which is sent only "
                "over https, or name another variable in --engine, with key_env=VARIABLE."
            )
        if faults:
            raise SetupError(" ".join(faults))

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def address(self) -> str:
        """The key of its saved pins, which is the same however the operator spells this machine.

        It also stays the same when the engine is found at one of the `other_urls`.
        """
        return address_of(self.url)

    def may_be(self, kind: str) -> bool:
        """Return False if the settings alone show that it is of another kind."""
        return self.kind in (None, kind) and self.vendor is None

    def endpoint(self, limits: Limits) -> Endpoint:
        return Endpoint(self.url, self.api_key, limits, self.key_advice)


def parse_engines(texts: list[str], default_key: str | None) -> list[EngineSpec]:
    """Parse every --engine. An LM Studio that is named twice gets the same settings in both."""
    return settle_keys([EngineSpec.parse(text, default_key) for text in texts])


def settle_keys(specs: list[EngineSpec]) -> list[EngineSpec]:
    """Keep LiteLLM's key from the LM Studios. Only all engines together say which key is whose."""
    attached = {spec.address: spec for spec in specs}
    litellm_keys = {spec.api_key for spec in specs if spec.studios and spec.api_key}
    studios = {
        studio.address: _merged(studio, attached.get(studio.address), litellm_keys)
        for spec in specs
        for studio in spec.studios
    }
    if any(studio.api_key in litellm_keys for studio in studios.values()):
        raise SetupError(
            "An --engine gives LiteLLM's key to LM Studio. Give LM Studio a key of its own or none."
        )
    return [
        studios.get(spec.address)
        or replace(
            spec,
            studios=tuple(studios[studio.address] for studio in spec.studios),
            may_hold_litellms_key=_may_hold_litellms_key(spec, specs),
        )
        for spec in specs
    ]


def _may_hold_litellms_key(spec: EngineSpec, specs: list[EngineSpec]) -> bool:
    keys = {other.api_key for other in specs if other is not spec and other.may_be("litellm")}
    return bool(spec.api_key) and spec.api_key in keys and spec.may_be("lmstudio")


def _merged(studio: EngineSpec, attached: EngineSpec | None, litellm_keys: set[str]) -> EngineSpec:
    """Combine an `lmstudio` option with the --engine, if any, that attaches the same LM Studio."""
    if attached is None:
        return studio
    merged = replace(attached, capacity=attached.capacity or studio.capacity)
    # Without `key_env`, it has the key that engines share, and that may be LiteLLM's.
    if not attached.key_variable and (studio.api_key or attached.api_key in litellm_keys):
        return replace(merged, api_key=studio.api_key, key_advice=studio.key_advice)
    return merged


def _studios(options: dict[str, list[str]], default_key: str | None) -> tuple[EngineSpec, ...]:
    """Return the LM Studios that the options name. They get no key unless one is named too."""
    variable, key = options.get("lmstudio_key_env", [None])[-1], None
    if variable is not None:
        if "lmstudio" not in options:
            raise SetupError("`lmstudio_key_env` in --engine needs lmstudio=ADDRESS beside it.")
        if not (key := default_key if variable == _SHARED_KEY else _key_in(variable)):
            raise SetupError(
                "The variable that lmstudio_key_env names in --engine holds no key. Export it."
            )
    try:
        urls = [_checked_url(location) for location in options.get("lmstudio", ())]
    except SetupError:
        raise SetupError(
            "`lmstudio` in --engine should look like http://127.0.0.1:1234, with no key in it."
        ) from None
    return tuple(
        EngineSpec(
            url=url.removesuffix("/v1"),
            prefix="/v1",
            kind="lmstudio",
            capacity=_number_option(options, "capacity"),
            api_key=key,
            key_variable=variable if variable != _SHARED_KEY else None,
            key_advice=_STUDIO_KEY_ADVICE,
        )
        for url in urls
    )


def hide_vendor_keys(specs: list[EngineSpec]) -> None:
    """Take the vendors' keys out of the environment, which every child process would inherit."""
    for spec in specs:
        if spec.vendor and spec.key_variable:
            os.environ.pop(spec.key_variable, None)


def _key_in(variable: str) -> str | None:
    # `docker run --env-file` passes quotes on as part of the value.
    key = os.environ.get(variable, "").strip().strip("\"'")
    return key if key and key.isprintable() else None


def _checked_url(location: str) -> str:
    url = (location if "://" in location else f"http://{location}").rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        has_port = parts.port != 0 and (parts.port or "://" in location)
        has_extras = parts.username or parts.fragment or " " in url
        if parts.scheme in ("http", "https") and parts.hostname and has_port and not has_extras:
            return url
    names = [key for key, kind in ENGINE_KINDS.items() if kind.port] + list(VENDORS)
    raise SetupError(
        "An --engine should look like http://127.0.0.1:8080, with no key in it, "
        f"or be one of {', '.join(names)}."
    )


def _number_option(options: dict[str, list[str]], name: str) -> int | None:
    if name not in options:
        return None
    value = options[name][-1]
    if not (value.isdecimal() and len(value) < 10 and int(value)):
        raise SetupError(f"`{name}` in --engine should be a whole number above 0.")
    return int(value)
