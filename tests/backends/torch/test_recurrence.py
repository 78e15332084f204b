"""The recurrent ops of every back end, against transformers' delta rule, PyTorch's convolution and NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from relume.backends.torch.backend import TorchBackend
from tests.support.recurrent import (
    FRESH,
    LAYERS,
    Conv,
    Mamba,
    Slots,
    chain,
    from_scratch,
    through_snapshots,
    tokens_for,
)

pytestmark = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def reference(layer, tokens):
    if isinstance(layer, Mamba):
        return layer.in_float64(tokens)
    x = torch.tensor(tokens)
    if isinstance(layer, Conv):
        weights = torch.tensor(layer.taps).T[:, None]
        out = functional.conv1d(x.T, weights, padding=layer.count - 1, groups=layer.width).T[: len(x)]
        return (getattr(functional, layer.activation)(out) if layer.activation else out).numpy()
    q, k, v, a, b = x[None].split(layer.widths, dim=2)
    q, k = (each.unflatten(2, (-1, layer.key_size)) for each in (q, k))
    if layer.tiled:
        q, k = (each.repeat(1, 1, layer.heads // layer.key_heads, 1) for each in (q, k))
    log_decay = torch.tensor(layer.rates) * functional.softplus(a + torch.tensor(layer.dt_bias))
    values = v.unflatten(2, (-1, layer.value_size))
    out, _ = torch_recurrent_gated_delta_rule(q, k, values, log_decay, b.sigmoid(), use_qk_l2norm_in_kernel=True)
    return out[0].flatten(1).numpy()


def assert_ends_like_the_reference(output, layer, history):
    expected = reference(layer, np.concatenate(history))[-len(output) :]
    # Not the size of these outputs: a first token's is a multiple of q . k, which may cancel to almost nothing.
    size = np.abs(reference(layer, tokens_for(layer, np.random.default_rng(2), 20))).max()
    np.testing.assert_allclose(output, expected, rtol=0, atol=3e-6 * size)


@pytest.mark.parametrize("name", ["native", "backend"])
def test_a_long_sequence(request, name, layer, rng):
    tokens = tokens_for(layer, rng, 200)
    assert_ends_like_the_reference(from_scratch(request.getfixturevalue(name), layer, tokens), layer, [tokens])


@pytest.mark.parametrize("name", ["native", "backend"])
def test_snapshots_forks_and_drafts(request, name, layer, rng):
    for output, history in through_snapshots(request.getfixturevalue(name), layer, rng):
        assert_ends_like_the_reference(output, layer, history)


def test_a_captured_step_takes_one_token_of_each_sequence_and_padding(backend, layer, rng):
    slots, prompt, tokens = Slots(backend, layer), tokens_for(layer, rng, 5), tokens_for(layer, rng, 5)
    slots.run((prompt, chain(FRESH, 0, 0, 0, 0, 1)))
    table = np.array([[0, 2], [0, 3], [1, 1], [FRESH, 7], [FRESH, 7]], np.int32)
    on_device = torch.tensor(tokens, device=slots.values.device)
    graph = backend.steps.capture(lambda ops, table: slots.forward(ops, on_device, table), [table])
    outputs = graph.replay([table]).cpu().numpy()
    for row, before in enumerate([prompt[:4], prompt[:4], prompt, prompt[:0], prompt[:0]]):
        assert_ends_like_the_reference(outputs[row : row + 1], layer, [before, tokens[row : row + 1]])
    (output,) = slots.run((tokens, chain(1, *[1] * 5)))
    assert_ends_like_the_reference(output, layer, [prompt, tokens[2:3], tokens])


def test_a_captured_step_reads_no_value(layer):
    meta = TorchBackend(torch.device("meta"))
    slots, tokens, table = Slots(meta, layer), torch.empty(3, layer.width, device="meta"), chain(0, 1, 2, 3)
    graph = meta.steps.capture(lambda ops, table: slots.forward(ops, tokens, table), [table])
    assert len(graph.replay([table])) == 3
