"""One package for each API: a translation to and from what the rest of `server/` does for all."""
