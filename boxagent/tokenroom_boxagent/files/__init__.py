"""Finds, downloads, inspects and deletes the model files on this machine."""
