"""The routes that only llama-server has, for the editors and tools that were written for it."""
