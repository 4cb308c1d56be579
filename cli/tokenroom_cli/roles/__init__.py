"""Builds each role from the settings, and runs it in this process."""
