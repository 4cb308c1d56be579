"""The console: the home page with its chat, the dashboard, and the routes that they call."""
