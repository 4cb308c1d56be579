"""Chooses, fetches and remembers the build of llama.cpp that suits this machine."""
