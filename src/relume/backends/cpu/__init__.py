"""The back end on Relume's native kernels."""
