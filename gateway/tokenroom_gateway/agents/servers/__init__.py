"""Talks to MCP servers. Only this package needs the extra `agents`."""
