"""MXFP4 and FP8 safetensors, against torch's float8 and transformers' decoders."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from relume.formats.files import ModelFile
from relume.formats.safetensors import read_safetensors
from relume.formats.tensors import TensorType, to_float32
from relume.models.weights import Weights
from relume.types.errors import ModelError
from tests.support.logits import relume_logits
from tests.support.tiny_models import tiny_model

MXFP4 = {"quant_method": "mxfp4"}
TOKENS = list(range(5, 45))


def fp8(block, **more):
    return {"quant_method": "fp8", "weight_block_size": block, **more}


def read(tensors, settings):
    """Each tensor has a shard to itself: scales need not lie beside their codes."""
    shards = [ModelFile("test.safetensors", save({name: tensor})) for name, tensor in tensors.items()]
    return read_safetensors(shards, {"quantization_config": settings})


def random_bytes(*shape, low=0, high=256):
    return torch.from_numpy(np.random.default_rng(0).integers(low, high, shape, np.uint8))


def random_fp8(*shape):
    return random_bytes(*shape).view(torch.float8_e4m3fn)


def random_scales(*shape):
    return torch.tensor(np.random.default_rng(1).uniform(1e-4, 1e-2, shape), dtype=torch.float32)


def assert_rows_are(rows, expected, decode):
    expected = expected.float().flatten(0, -2).numpy()
    for start, stop in [(0, rows.rows), (1, 2), (3, rows.rows - 1), (rows.rows // 2 - 1, rows.rows)]:
        np.testing.assert_array_equal(decode(rows.read(start, stop)), expected[start:stop], strict=True)


def test_mxfp4_experts_are_one_tensor_with_the_same_values():
    blocks, scales = random_bytes(3, 10, 5, 16), random_bytes(3, 10, 5, low=100, high=140)
    weights = Weights(read({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, MXFP4))
    assert weights.type_of("experts.down_proj") is TensorType.MXFP4
    rows = weights.take_rows("experts.down_proj", 3, 10, 160)
    weights.finish()
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert_rows_are(rows, expected, lambda data: gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "stated", "scales", "block"),
    [
        ((256, 384), [128, 128], random_scales(2, 3), (128, 128)),
        ((192, 130), [128, 128], random_scales(2, 2).bfloat16(), (128, 128)),
        ((3, 20, 50), [8, 16], random_scales(3, 3, 4).half(), (8, 16)),
        ((20, 50), [1, 32], random_bytes(20, 2, low=110, high=130).view(torch.float8_e8m0fnu), (1, 32)),
        ((20, 50), None, random_scales(), (20, 50)),
        ((20, 50), [8, 16], random_scales(1), (20, 50)),
        ((3, 20, 50), None, random_scales(3, 1, 1), (20, 50)),
        ((3, 20, 50), None, random_scales(3, 2, 1), (10, 50)),
    ],
    ids=["blocks", "ragged", "experts", "E8M0", "tensor", "table", "each expert", "gate and up"],
)
def test_fp8_is_the_nearest_bf16(shape, stated, scales, block, transposed):
    codes = random_fp8(*shape)
    tensors = {"a.weight": codes, "a.weight_scale_inv": scales, "a.activation_scale": torch.tensor(0.3)}
    weights = Weights(read(tensors, fp8(stated)))
    spread = torch.atleast_2d(scales.float()).repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    expected = (codes.float() * spread[..., : shape[-2], : shape[-1]]).bfloat16()
    if transposed:
        expected = expected.mT
    rows = (weights.take_transposed if transposed else weights.take_rows)("a.weight", *expected.shape)
    weights.finish()
    assert_rows_are(rows, expected, lambda data: to_float32(data, rows.type))


def test_the_settings_are_consumed_wherever_they_are():
    content = save({"w": random_fp8(4, 4), "w_scale_inv": random_scales()})
    config = {"text_config": {"quantization_config": fp8(None), "a": 1}, "b": 2}
    checkpoint = read_safetensors([ModelFile("test.safetensors", content)], config)
    assert (checkpoint.metadata, list(checkpoint.tensors)) == ({"text_config": {"a": 1}, "b": 2}, ["w"])


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        *[
            ({}, {"quant_method": method}, f"quantised with '{method.upper()}'.*a GGUF of it")
            for method in ("gptq", "awq", "bitsandbytes", "compressed-tensors", "modelopt")
        ],
        ({}, {"load_in_4bit": True}, "BITSANDBYTES"),
        ({}, "fp8", "for another engine"),
        ({}, fp8([128, 128], expert_dtype="fp4"), "experts in 'FP4'"),
        ({}, fp8([128, 0]), "weight_block_size to .128, 0."),
        ({"w": random_fp8(4, 4)}, fp8(None), "no 'w_scale_inv'"),
        ({"w": random_fp8(4), "w_scale_inv": random_scales()}, fp8(None), "no FP8 matrix"),
        ({"w": random_fp8(4, 4), "w_scale_inv": torch.tensor(1)}, fp8(None), "is I64"),
        ({"w": random_fp8(8, 8), "w_scale_inv": random_scales(2, 2)}, fp8([2, 4]), r"not the \(4, 2\)"),
        ({"w_blocks": random_bytes(2, 2, 16)}, MXFP4, "no 'w_scales'"),
        ({"w_blocks": random_bytes(2, 2, 8), "w_scales": random_bytes(2, 2)}, MXFP4, "not rows of MXFP4"),
        ({"w_blocks": random_bytes(2, 2, 16), "w_scales": random_bytes(2, 3)}, MXFP4, r"U8 with shape \(2, 2\)"),
        ({"w_blocks": random_bytes(1, 1, 16), "w_scales": random_bytes(1, 1), "w": torch.ones(1)}, MXFP4, "both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(tensors, settings, message):
    with pytest.raises(ModelError, match=message):
        read(tensors, settings)


def as_fp8(values, block):
    rows, columns = values.shape
    height, width = block or (rows, columns)
    blocks = torch.from_numpy(values).reshape(rows // height, height, columns // width, width)
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).reshape(rows, columns).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales if block else scales.squeeze()}


@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", [16, 16]), ("mistral", None)])
def test_an_fp8_model_gives_the_logits_of_the_weights_that_transformers_makes_of_it(family, block, tmp_path):
    model = tiny_model(family)
    stored = {name: torch.from_numpy(values) for name, values in model.tensors.items()}
    decoded = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        parts = as_fp8(model.tensors[name], block)
        decoded[name] = Fp8Dequantize(None).convert(parts)["weight"].bfloat16()
        parts |= {} if block else {"activation_scale": torch.tensor(0.1)}
        stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
    save_file(decoded, model.save(tmp_path / "plain") / "model.safetensors")
    model.config["quantization_config"] = fp8(block, activation_scheme="dynamic" if block else "static")
    save_file(stored, model.save(tmp_path / "fp8") / "model.safetensors")
    for quantize in (None, "q8_0"):
        logits, expected = (relume_logits(tmp_path / name, TOKENS, quantize=quantize) for name in ("fp8", "plain"))
        assert np.isfinite(logits).all()
        np.testing.assert_array_equal(logits, expected)
