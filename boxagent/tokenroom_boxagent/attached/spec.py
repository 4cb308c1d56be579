"""Parses an --engine, such as `http://host:8000?model=m`. docs/engines.md has the options."""

import contextlib
import os
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.vendors import VENDORS, Vendor, vendor_at
from tokenroom_common.hostnames import host_and_port, is_loopback
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten

_OPTIONS = ("kind", "model", "ctx", "capacity", "key_env")
_SHARED_KEY = "TOKENROOM_ENGINE_API_KEY"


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
        )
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
        parts = urlsplit(self.url)
        host = "127.0.0.1" if is_loopback(self.host) or self.host == "0.0.0.0" else self.host
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return host_and_port(host, port) + parts.path


def parse_engines(texts: list[str], default_key: str | None) -> list[EngineSpec]:
    return [EngineSpec.parse(text, default_key) for text in texts]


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
