"""Compares tokenroom with the real Ollama, on a real engine and model."""
