"""Checks the signature of the operator's commands, and carries them out."""
