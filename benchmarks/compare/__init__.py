"""Compares tokenroom with the engine alone, nginx, sglang-router and LiteLLM."""
