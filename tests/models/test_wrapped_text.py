"""Text models inside a wrapper whose tower Relume does not run, saved by transformers itself."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.support.logits import IN_FLOAT32, distance, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import VOCAB_SIZE, write_hf_tokenizer

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 80).tolist()
TOLERANCE = 0.02
DECODERS = {"mistral3": "ministral3", "lfm2_vl": "lfm2", "lfm3_vl": "lfm3"}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"num_key_value_heads": 2, "head_dim": 16}


def wrapped(kind, folder, tied=False):
    text = tiny_model(DECODERS[kind], tie_word_embeddings=tied)
    settings = {"text_config": dict(text.config), "vision_config": dict(VISION), "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(kind, projector_hidden_size=32, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    alone = load_transformers(text.save(folder / "alone"))
    model.model.language_model.load_state_dict(alone.model.state_dict())
    model.lm_head.load_state_dict(alone.lm_head.state_dict())
    return model.eval().requires_grad_(False)


def saved(model, folder, as_published=True):
    model.save_pretrained(folder, save_original_format=as_published)
    write_hf_tokenizer(folder)
    return folder


@pytest.mark.parametrize(("kind", "tied"), [("mistral3", False), *((kind, True) for kind in DECODERS)])
def test_text_agrees_with_transformers(kind, tied, tmp_path):
    model = wrapped(kind, tmp_path, tied)
    expected = transformers_logits(model, TOKENS)
    for as_published in (False, True):
        folder = saved(model, tmp_path / str(as_published), as_published)
        assert distance(relume_logits(folder, TOKENS), expected) < TOLERANCE


def test_ministral_3_ties_its_output_by_default(tmp_path):
    folder = saved(model := wrapped("mistral3", tmp_path, tied=True), tmp_path)
    config = json.loads((folder / "config.json").read_bytes())
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    assert transformers.AutoConfig.from_pretrained(folder).tie_word_embeddings
    assert distance(relume_logits(folder, TOKENS), transformers_logits(model, TOKENS)) < TOLERANCE


def test_ministral_3_in_fp8_as_mistral_publishes_it(tmp_path):
    """A scale for each matrix, in BF16, and the same weights once more in Mistral's own format."""
    folder = saved(model := wrapped("mistral3", tmp_path), tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for name, values in model.model.language_model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = (values.abs().max() / 440).bfloat16()
            parts = {"weight": (values / scale).to(torch.float8_e4m3fn), "weight_scale_inv": scale}
            values.copy_(Fp8Dequantize(None).convert(dict(parts))["weight"].bfloat16())
            stem = "language_model.model." + name.removesuffix("weight")
            tensors |= {stem + ending: part for ending, part in (parts | {"activation_scale": scale * 2}).items()}
    save_file(tensors, folder / "model.safetensors")
    save_file({"tok_embeddings.weight": torch.ones(2)}, folder / "consolidated.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    (folder / "config.json").write_text(json.dumps(config))
    assert distance(relume_logits(folder, TOKENS, **IN_FLOAT32), transformers_logits(model, TOKENS)) < TOLERANCE
