"""Runs the `tokenroom` command for `python -m tokenroom_cli`."""

from tokenroom_cli.main import main

main()
