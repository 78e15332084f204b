"""`relume perplexity`."""
