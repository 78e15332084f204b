"""The parts that layers are made of. A file holds a block's config, the tensors that it takes and its forward pass."""
