import gguf
import numpy as np
import pytest

from relume.formats.codebooks import CODEBOOKS, levels_of, take_apart
from tests.support.kernels import random_rows


@pytest.mark.parametrize("stored_as", CODEBOOKS, ids=lambda kind: kind.name)
def test_every_entry_gives_ggufs_weights(stored_as):
    data, expected = random_rows(np.random.default_rng(0), stored_as, 64, 4096)
    blocks, codebook = take_apart(data, stored_as), CODEBOOKS[stored_as]
    indices = blocks.low if blocks.high is None else blocks.low + 256 * blocks.high.astype(int)
    assert len(np.unique(indices)) == len(codebook.ranks) == getattr(gguf.quants, stored_as.name).grid_shape[0]
    scales = blocks.d.astype(np.float32) * codebook.unit * (2 * blocks.scales + 1)
    weights = levels_of(blocks, codebook).reshape(*scales.shape, -1) * scales[..., None]
    np.testing.assert_array_equal(weights.reshape(expected.shape), expected, strict=True)
