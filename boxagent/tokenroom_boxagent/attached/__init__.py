"""Serves the models of engines that another program runs, such as Ollama or vLLM."""
