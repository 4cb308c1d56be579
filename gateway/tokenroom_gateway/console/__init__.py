"""The console: the home page with its chat, models, members, the dashboard, and their routes."""
