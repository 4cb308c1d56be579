"""Turns what any engine writes into text, reasoning and tool calls. It does no I/O."""
