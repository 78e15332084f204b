"""HTTP APIs over one engine, a chat page, and their deployment on Ray."""
