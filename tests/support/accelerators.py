"""Which device the PyTorch back end's tests run on."""

import os

DEVICE = os.environ.get("RELUME_TEST_DEVICE", "CPU").upper()
TORCH_DEVICE = "TORCH:CPU" if DEVICE == "CPU" else DEVICE
ON_CUDA = DEVICE.startswith(("CUDA", "GPU"))
