"""Installs a role as a service of systemd or launchd, for `tokenroom service`."""
