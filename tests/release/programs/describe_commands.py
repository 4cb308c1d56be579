"""Prints as JSON every command of `tokenroom`, with its arguments and flags."""

import json
from importlib.metadata import entry_points
from unittest import mock

import typer


def describe(command):
    flags, arguments, required = {}, {}, []
    for parameter in command.params:
        is_switch = getattr(parameter, "is_flag", False)
        facts = {
            "takes_value": not is_switch,
            "repeats": parameter.multiple or parameter.nargs == -1,
            "default": bool(parameter.default) if is_switch else parameter.default,
        }
        if parameter.param_type_name == "argument":
            name = f"argument {len(arguments)}"
            arguments[name] = facts
        else:
            name = parameter.opts[0]
            flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
        if parameter.required:
            required.append(name)
    return {
        "flags": flags,
        "arguments": arguments,
        "required": required,
        "commands": {name: describe(c) for name, c in getattr(command, "commands", {}).items()},
    }


# The app is caught on its way to being run, so that it may live in any module.
with mock.patch.object(typer.Typer, "__call__", autospec=True) as run:
    entry_points(group="console_scripts")["tokenroom"].load()()
print(json.dumps(describe(typer.main.get_command(run.call_args.args[0]))))
