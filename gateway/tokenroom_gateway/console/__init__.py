"""The console: the home page with its chat, the models page, the dashboard, and their routes."""
