import gguf
import numpy as np
import pytest

from relume.formats.tensors import TensorType
from relume.loading.quantize import quantize

random = np.random.default_rng(0)
halves = np.arange(-126, 126, dtype=np.float32).reshape(-1, 1) + np.float32(0.5)


def with_peak(values, peak):
    """Blocks whose scale is 1, so that `values` are rounded as they stand."""
    return np.hstack([np.full((len(values), 1), peak), np.repeat(values, 31, axis=1)]).astype(np.float32)


CASES = {
    "normal": random.normal(size=(64, 256)),
    "many magnitudes": random.normal(size=(64, 64)) * 10.0 ** random.integers(-12, 4, size=(64, 1)),
    "zeros": np.zeros((2, 32)),
    "negative zeros": -np.zeros((2, 32)),
    "peaks of both signs": random.integers(-3, 4, size=(64, 32)),
    "halves": with_peak(halves, 127),
    "just under halves": with_peak(np.nextafter(halves, np.float32(0)), 127),
    "halves of four bits": with_peak(halves[118:134], -8),
}


@pytest.mark.parametrize("target", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("case", CASES)
def test_blocks_equal_the_gguf_packages(case, target):
    values = CASES[case].astype(np.float32)
    expected = gguf.quants.quantize(values, gguf.GGMLQuantizationType[target])
    np.testing.assert_array_equal(quantize(values, TensorType[target]), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", ["Q8_0", "Q4_0"])
def test_values_too_faint_for_a_scale_become_zero(target):
    blocks = quantize(np.full((1, 32), 1e-40, np.float32), TensorType[target])
    assert not gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[target]).any()
