"""The `relume` command line: one file a command."""
