"""Continuous batching on a paged KV cache."""
