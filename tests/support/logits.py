"""Logits at every position of a text, from Relume and from the references."""

import os

import numpy as np

from relume.engine.graph_cache import GraphCache
from relume.engine.replay import Chunk
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from tests.support.passes import PlainRunner

# RELUME_TEST_DEVICE=CUDA pytest tests/models checks the families on another device.
DEVICE = os.environ.get("RELUME_TEST_DEVICE", "CPU")
BLOCK_SIZE = 32
# Some CPUs would round the activations of a BF16 model, which the float32 references do not.
IN_FLOAT32 = {"precision": "f32"} if DEVICE == "CPU" else {}


def relume_logits(model, tokens, decoded=4, **options):
    """All but the last `decoded` tokens go in as a prompt, and those one at a time."""
    loaded = load_model(model, LoadOptions(**{"device": DEVICE, "threads": 1, **options}))
    blocks = list(range(-(-len(tokens) // BLOCK_SIZE)))
    runner = PlainRunner(loaded.decoder, loaded.backend, GraphCache(), len(blocks), BLOCK_SIZE)
    ends = range(len(tokens) - decoded, len(tokens) + 1)
    chunks = [
        Chunk(tokens[start:end], start, blocks, end - start) for start, end in zip([0, *ends], ends, strict=False)
    ]
    return np.array([row.copy() for chunk in chunks for row in runner.run([chunk])])


def load_transformers(folder):
    """The float32 model, with proof that it found all its weights."""
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.requires_grad_(False)


def transformers_logits(model, tokens):
    import torch

    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def llama_cpp_logits(path, tokens, context=256):
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=context, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


def distance(logits, expected):
    """The largest difference, in standard deviations of the expected logits. NaN if any logit is."""
    assert logits.shape == expected.shape
    return float(np.abs(logits - expected).max() / expected.std())
