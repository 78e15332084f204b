"""Jinja's sandbox keeps a template from the host. This one also keeps it from the host's time and memory."""
