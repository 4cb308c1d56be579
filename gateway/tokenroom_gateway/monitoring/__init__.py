"""What a gateway tells its operator: usage, savings, metrics and alerts."""
