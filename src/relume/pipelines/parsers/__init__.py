"""The public parsers, which read thoughts and tool calls out of an answer."""
