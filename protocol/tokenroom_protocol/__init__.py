"""The vocabulary of all roles: messages, kinds of work, errors and limits. It has no I/O."""
