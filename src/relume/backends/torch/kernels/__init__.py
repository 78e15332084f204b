"""Triton kernels for CUDA. Activations are float32 rows whose columns are adjacent."""
