"""An F16 matrix becomes BF16 only if no weight changes, and the precision of its products can be chosen."""

import numpy as np
import pytest
import torch

from relume import ConfigError, LLMPipeline
from relume.backends.cpu import _native, machine
from relume.formats.rows import StoredRows
from relume.formats.tensors import TensorType, to_float32
from relume.loading import bf16
from relume.loading.bf16 import as_bf16_where_exact
from tests.support.loading import load, logit_bits
from tests.support.tiny_models import tiny_model

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)
HALVES = HALVES[~np.isnan(HALVES)]


def through_bf16(values):
    return torch.tensor(values).bfloat16().float().numpy()


def converted(*parts):
    rows = [StoredRows(TensorType.F16, len(values), 1, values.view(np.uint8)) for values in parts]
    return as_bf16_where_exact({"matrix": rows}, lambda data: None)["matrix"]


def test_every_f16_that_pytorch_can_hold_in_bf16_keeps_its_value():
    fitting = HALVES[through_bf16(HALVES) == HALVES]
    assert (fitting.view(np.uint16) & 7).any()
    [part] = converted(fitting)
    assert part.type is TensorType.BF16
    np.testing.assert_array_equal(to_float32(part.read(), part.type).ravel(), fitting)


def test_one_other_value_in_any_piece_or_part_keeps_the_whole_matrix_f16(monkeypatch):
    monkeypatch.setattr(bf16, "PIECE_BYTES", 8)
    for other in HALVES[through_bf16(HALVES) != HALVES][::37]:
        parts = converted(np.ones(3, np.float16), np.float16([1] * 9 + [other]))
        assert [part.type for part in parts] == [TensorType.F16] * 2


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_f16_file_of_a_bf16_model_runs_as_that_model(tmp_path, family):
    model = tiny_model(family)
    for name, values in model.tensors.items():
        model.tensors[name] = through_bf16(values).astype(np.float16).astype(np.float32)
    f16, f32 = (model.save_gguf(tmp_path / f"{kind}.gguf", kind) for kind in ("F16", "F32"))
    loaded = load(f16, precision="f32")
    assert [run.type for run in loaded.decoder.weights["layers.0.qkv"].runs] == [TensorType.BF16]
    assert logit_bits(loaded) == logit_bits(load(f32))


@pytest.mark.parametrize(
    ("runnable", "choices"),
    [
        (["avx512-bf16", "avx512", "avx2"], ["avx512-bf16", "avx512", "avx512-bf16"]),
        (["avx512", "avx512-bf16", "avx2"], ["avx512", "avx512", "avx512-bf16"]),
    ],
    ids=["AMD", "Intel"],
)
def test_the_precision_picks_the_instruction_set(monkeypatch, runnable, choices):
    monkeypatch.delenv("RELUME_ISA", raising=False)
    monkeypatch.setattr(_native, "instruction_sets", lambda: runnable)
    assert [machine.choose_instruction_set(each) for each in (None, "f32", "bf16")] == choices


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"INFERENCE_PRECISION_HINT": "f16"}, "must be f32 or bf16, not 'f16'"),
        ({"precision": "BF16"}, "this CPU has no products in bf16"),
        ({"precision": "f32", "device": "TORCH:CPU"}, 'only the device "CPU" has a choice'),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(monkeypatch, properties, message):
    monkeypatch.delenv("RELUME_ISA", raising=False)
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["avx2", "portable"])
    with pytest.raises(ConfigError, match=message):
        LLMPipeline("absent.gguf", **properties)
