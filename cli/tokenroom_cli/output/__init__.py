"""What the commands print: messages, tables, progress and the log."""
