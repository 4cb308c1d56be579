"""Helpers for the operating system: file locks, child processes and threads."""
