"""Prints as JSON the release's settings, its choices for flags, and its HTTP routes.

It runs only on the release. The modules and names below are the release's, so leave them as they
are when this checkout renames its own.
"""

import json
from pathlib import Path
from unittest import mock

import tokenroom.sources

import tokenroom_cli.settings
import tokenroom_gateway.app
import tokenroom_gateway.monitoring.monitor
import tokenroom_protocol.options


def describe_fields(model, prefix=""):
    fields = {}
    for name, schema in model.model_json_schema()["properties"].items():
        schema |= schema.get("anyOf", [{}])[0]
        fields[name] = {
            "variable": tokenroom.sources.variable_name(prefix + name),
            "default": schema.get("default"),
            "choices": schema.get("enum", []),
            "is_path": schema.get("format") == "path",
        }
    return fields


def list_routes(**gateway_parts):
    backend, access, aliases = mock.Mock(), mock.Mock(origins=()), mock.Mock()
    with mock.patch.object(tokenroom_gateway.app, "Starlette") as starlette:
        tokenroom_gateway.app.create_app(
            backend, access, aliases, tokenroom.Limits(), needs_model=False, **gateway_parts
        )
    routes = starlette.call_args.kwargs["routes"]
    return [[method, route.path] for route in routes for method in sorted(route.methods)]


settings = describe_fields(tokenroom_cli.settings.Settings)
del settings["limits"]
monitor = tokenroom_gateway.monitoring.monitor.Monitor(
    mock.Mock(), Path(), mock.Mock(), {}, tokenroom.Limits()
)
release = {
    "settings": settings,
    "limits": describe_fields(tokenroom.Limits, "limits."),
    "model_options": describe_fields(tokenroom_protocol.options.ModelOptions),
    "sampling": list(tokenroom_protocol.options.Sampling.model_fields),
    "routes": {"box": list_routes(), "gateway": list_routes(monitor=monitor, room=mock.Mock())},
}
print(json.dumps(release))
