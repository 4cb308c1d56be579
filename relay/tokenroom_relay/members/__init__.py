"""The members of a room: their list, the rules for their frames, and the operator's changes."""
