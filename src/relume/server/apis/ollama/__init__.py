"""Ollama's API, for the editors and tools that were made for it."""
