"""The operator's commands: checking their signature, and carrying them out."""
