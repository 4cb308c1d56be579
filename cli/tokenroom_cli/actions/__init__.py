"""What the commands do when they do not run a role. Each is imported only when it is needed."""
