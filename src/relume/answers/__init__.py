"""Reads thoughts and tool calls out of an answer, and enforces their form. It knows no API."""
