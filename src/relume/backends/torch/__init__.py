"""The back end on PyTorch, for CUDA and other devices."""
