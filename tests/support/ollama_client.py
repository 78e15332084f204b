"""Ollama's own client, pointed at a test's server."""

import ollama


def client_of(server, key=None):
    key = key or server.api_key
    return ollama.Client(server.url, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=60)


def seen(server):
    """The last prompt of a scripted model."""
    return server.core.tokenizer.decode(server.actor.prompt, skip_special_tokens=False)
