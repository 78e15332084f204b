"""From a text or a chat, with its tools and pictures, to the tokens that a model reads."""
