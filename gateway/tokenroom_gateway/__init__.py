"""The gateway serves a backend over HTTP: four API dialects, the console and monitoring."""
