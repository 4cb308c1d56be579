"""The `tokenroom` command: it parses flags and settings, wires up the roles and prints."""
