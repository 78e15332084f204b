"""The device under test: `RELUME_TEST_DEVICE=CUDA pytest tests/models tests/pipelines tests/backends/torch`."""

import os

DEVICE = os.environ.get("RELUME_TEST_DEVICE", "CPU").upper()
TORCH_DEVICE = "TORCH:CPU" if DEVICE == "CPU" else DEVICE
ON_CUDA = DEVICE.startswith(("CUDA", "GPU"))

# Of a log-probability, between two ways to batch a request: a sum in another order may round a key to the next F16.
BATCHING_TOLERANCE = 0.01


class _Nearly(float):
    """Unlike `pytest.approx`, it may stand on both sides of a comparison."""

    def __eq__(self, other):
        return abs(self - other) <= BATCHING_TOLERANCE

    def __ne__(self, other):
        return not self == other


def in_any_batch(scores):
    """What batching leaves of scores: every bit on the CPU back end, and nearly that on the others."""
    return scores if DEVICE == "CPU" else [_Nearly(score) for score in scores]
