"""Structural tags as a grammar."""
