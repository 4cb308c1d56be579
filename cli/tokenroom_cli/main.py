"""The entry point. It delays its imports, so that an early Ctrl-C prints no traceback."""

import sys


def main() -> None:
    try:
        from tokenroom_cli.commands import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)  # as a shell reports SIGINT
