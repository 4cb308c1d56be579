"""Runs many short `tokenroom` commands in one process, which saves a start for each.

Standard input is a JSON list of [arguments, variables]. It prints a list of [exit code, errors].
"""

import contextlib
import io
import json
import os
import sys
from importlib.metadata import entry_points
from unittest import mock

main = entry_points(group="console_scripts")["tokenroom"].load()


def run(arguments, variables):
    code, errors = 0, io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tokenroom", *arguments]),
        mock.patch.dict(os.environ, variables),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(errors),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return code, errors.getvalue()


print(json.dumps([run(*command) for command in json.load(sys.stdin)]))
