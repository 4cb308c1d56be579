"""Runs tokenroom beside the engine alone, nginx, sglang-router and LiteLLM."""
