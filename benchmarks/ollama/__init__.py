"""tokenroom beside the real Ollama, with a real engine and model."""
