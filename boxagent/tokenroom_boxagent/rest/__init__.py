"""Gives cards back to the machine's owner, and lets an idle machine sleep."""
