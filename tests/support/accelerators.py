"""The device under test: `RELUME_TEST_DEVICE=CUDA pytest tests/models tests/pipelines tests/backends/torch`."""

import os

import pytest

DEVICE = os.environ.get("RELUME_TEST_DEVICE", "CPU").upper()
TORCH_DEVICE = "TORCH:CPU" if DEVICE == "CPU" else DEVICE
ON_CUDA = DEVICE.startswith(("CUDA", "GPU"))

# Of a log-probability, between two ways to batch a request: a sum in another order may round a key to the next F16.
BATCHING_TOLERANCE = 0.01


def in_any_batch(scores):
    """What batching leaves of scores: every bit on the CPU back end, and nearly that on the others."""
    return scores if DEVICE == "CPU" else pytest.approx(scores, abs=BATCHING_TOLERANCE)
