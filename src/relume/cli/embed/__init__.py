"""`relume embed`."""
