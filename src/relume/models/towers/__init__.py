"""Vision towers, and how each family prepares a picture for its own."""
