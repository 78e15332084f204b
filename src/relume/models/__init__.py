"""Models, written once over `Ops`."""
