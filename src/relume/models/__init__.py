"""Model definitions: blocks, the stack of them, and the families that list them for a model file."""
