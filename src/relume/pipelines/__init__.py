"""The public pipelines, all over the one engine."""
