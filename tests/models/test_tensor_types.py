"""Whole models in the types that no `quantize` makes: the IQ codebooks, and gpt-oss's MXFP4 safetensors."""

import itertools

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from relume.formats.codebooks import CODEBOOKS
from relume.formats.tensors import TensorType
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from tests.support.accelerators import DEVICE
from tests.support.kernels import FACTOR_OFFSETS
from tests.support.logits import distance, llama_cpp_logits, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import VOCAB_SIZE

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 40).tolist()
IN_FLOATS = 0.02  # keys and values are F16
ROUNDED = 0.3  # the CPU's quantised products round activations to a byte


def coded_like(values, stored_as, rng):
    """Random blocks whose weights spread as `values` do, and those weights. The gguf package only decodes them."""
    blocks = rng.integers(0, 256, (*values.shape[:-1], values.shape[-1] // 256, stored_as.block_bytes), np.uint8)

    def with_factor(factor):
        half = np.array([factor], np.float16)
        for offset in FACTOR_OFFSETS[stored_as.name]:
            blocks[..., offset : offset + 2] = half.view(np.uint8)
        if stored_as is TensorType.IQ1_M:
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | (half.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
        data = blocks.reshape(*values.shape[:-1], -1)
        return data, gguf.dequantize(data, gguf.GGMLQuantizationType[stored_as.name])

    return with_factor(values.std() / with_factor(1)[1].std())


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A GGUF whose matrices take the seven types in turn, and one of the same weights as F32."""
    folder, rng = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
    coded, plain = (to_gguf(tiny_model(hidden_size=256, intermediate_size=256)) for _ in range(2))
    matrices = [name for name, values in coded.tensors.items() if values.ndim == 2]
    types = dict(zip(matrices, itertools.cycle(CODEBOOKS)))
    for name, stored_as in types.items():
        coded.tensors[name], plain.tensors[name] = coded_like(plain.tensors[name], stored_as, rng)
    return coded.save(folder / "coded.gguf", lambda name: types[name].name), plain.save(folder / "plain.gguf")


@pytest.mark.parametrize(("device", "tolerance"), [("CPU", ROUNDED), ("TORCH:CPU", IN_FLOATS)])
def test_codebook_types_give_the_logits_of_ggufs_weights(mixed, device, tolerance):
    coded, plain = (relume_logits(path, TOKENS, device=device) for path in mixed)
    assert distance(coded, plain) < tolerance


@pytest.mark.skipif(DEVICE != "CPU", reason="only the CPU back end keeps these types, and is exact")
def test_codebook_types_keep_their_size_and_their_bits_in_the_model_cache(mixed, tmp_path):
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(mixed[0]).tensors)
    assert stored <= load_model(mixed[0], LoadOptions(cache_dir=tmp_path, threads=1)).weight_bytes < 1.02 * stored
    warm = relume_logits(mixed[0], TOKENS, decoded=20, device="CPU", cache_dir=tmp_path, threads=2)
    np.testing.assert_array_equal(warm, relume_logits(mixed[0], TOKENS, device="CPU"))


@pytest.mark.peer
def test_codebook_types_agree_with_llama_cpp(mixed):
    assert distance(relume_logits(mixed[0], TOKENS), llama_cpp_logits(mixed[0], TOKENS)) < ROUNDED


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """As OpenAI publishes it, and with its experts as the floats that transformers makes of them."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, rng, model = tmp_path_factory.mktemp("gpt-oss"), np.random.default_rng(0), tiny_model("gpt_oss")
    stored = dict(model.tensors)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = (floats := stored.pop(name)).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        exponent = 127 + round(np.log2(floats.std() / 3))
        scales = rng.integers(exponent - 1, exponent + 1, blocks.shape[:-1], np.uint8)
        stored |= {name + "_blocks": blocks, name + "_scales": scales}
        decoded = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
        model.tensors[name] = decoded.numpy()
    plain = model.save(folder / "plain")
    converted = model.save_gguf(folder / "model.gguf", lambda name: "MXFP4" if "_exps" in name else "F32")
    model.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    save_file(stored, model.save(folder / "mxfp4") / "model.safetensors")
    return folder / "mxfp4", plain, converted


@pytest.mark.parametrize(("device", "tolerance"), [("CPU", ROUNDED), ("TORCH:CPU", IN_FLOATS)])
def test_gpt_oss_from_mxfp4_safetensors_agrees_with_transformers(gpt_oss, device, tolerance):
    expected = transformers_logits(load_transformers(gpt_oss[1]), TOKENS)
    assert distance(relume_logits(gpt_oss[0], TOKENS, device=device), expected) < tolerance


def test_gpt_oss_from_mxfp4_safetensors_is_its_gguf(gpt_oss, tmp_path):
    both = gpt_oss[0], gpt_oss[2]
    assert len({load_model(path, LoadOptions(threads=1)).weight_bytes for path in both}) == 1
    np.testing.assert_array_equal(*(relume_logits(path, TOKENS, device="CPU", cache_dir=tmp_path) for path in both))
