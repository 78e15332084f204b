"""The quantiser's search. It is tested here so that the sanitizers and the other architecture cover it too."""

import hashlib

import gguf
import numpy as np
import pytest

from relume.backends.cpu import _native
from relume.formats.tensors import TensorType
from relume.loading.k_quants import LARGEST_WEIGHT, fit_blocks

pytestmark = pytest.mark.filterwarnings("error")

GRIDS = {"Q4_K": (32, 16), "Q5_K": (32, 32), "Q6_K": (16, 64), "Q5_0": (32, 32)}  # a group's values and levels
random = np.random.default_rng(0)
NORMAL = random.normal(size=(37, 256))
CASES = {
    "normal": NORMAL * 0.02,
    "heavy tails": random.standard_t(3, size=(37, 256)),
    "many magnitudes": NORMAL * 10.0 ** random.integers(-2, 5, size=(37, 1)),
    "the largest": NORMAL / np.abs(NORMAL).max(axis=1, keepdims=True) * LARGEST_WEIGHT,
    "positive": np.abs(NORMAL),
}


def restored(values, kind):
    blocks = fit_blocks(values.astype(np.float32), TensorType[kind])
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).reshape(values.shape)


def rounded_plainly(values, kind):
    """To evenly spaced levels that span each group, with scales that cost no bits."""
    size, levels = GRIDS[kind]
    groups = values.reshape(-1, size)
    if kind in ("Q4_K", "Q5_K"):
        low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
        step = (high - low) / (levels - 1)
    else:
        low, step = 0, np.abs(groups).max(axis=1, keepdims=True) / (levels // 2 - 1)
    return (low + np.round((groups - low) / step) * step).reshape(values.shape)


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("case", CASES)
def test_the_search_beats_plain_rounding(case, kind):
    values = CASES[case]
    ours, plain = (
        ((each(values, kind) - values) ** 2).sum(1) / (values**2).sum(1) for each in (restored, rounded_plainly)
    )
    assert ours.mean() < plain.mean()


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-40, 1e-12])
def test_zeros_and_values_too_faint_for_a_scale_become_zero(value, kind):
    assert not restored(np.full((1, 256), value), kind).any()


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("value", [0.3, -0.3, LARGEST_WEIGHT, -LARGEST_WEIGHT])
def test_a_value_survives_among_its_like_and_alone_among_zeros(value, kind):
    values = np.zeros((2, 256))
    values[0] = values[1, 70] = value
    np.testing.assert_allclose(restored(values, kind), values, atol=abs(value) / 200)


@pytest.mark.parametrize("kind", GRIDS)
def test_a_block_does_not_depend_on_its_neighbours(kind):
    target = TensorType[kind]
    blocks = CASES["many magnitudes"].astype(np.float32).reshape(-1, target.block_values)[:37]
    np.testing.assert_array_equal(fit_blocks(blocks, target), np.vstack([fit_blocks(each, target) for each in blocks]))


def test_every_cpu_and_compiler_finds_the_same_blocks():
    """If the search is changed on purpose, raise CONVERTER_VERSION along with this digest."""
    whole = np.frombuffer(hashlib.shake_128(b"weights").digest(1 << 18), "<i2").astype(np.float32)
    values = whole[0::2] * whole[1::2] / np.float32(3e9)
    blocks = b"".join(fit_blocks(values, TensorType[kind]).tobytes() for kind in GRIDS)
    assert hashlib.sha256(blocks).hexdigest()[:16] == "6a3f84531785026b"


def test_arrays_of_the_wrong_size_are_refused():
    arrays = np.zeros(255, np.float32), np.zeros(2, np.float32), np.zeros(16, np.int8), np.zeros(256, np.uint8)
    with pytest.raises(ValueError, match="do not fit"):
        _native.fit_blocks((8, 32, 0, 15, 63), *arrays)
