"""The OpenAI API over one engine, and its deployment on Ray."""
