"""Tiny models with draft heads, and a way to see every row of logits that a head gives."""

import re
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from relume import draft_model
from relume.engine.engine import Engine
from relume.engine.jobs.sampling import SamplingJob
from tests.support.families import gemma4
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import TinyModel, tiny_model
from tests.support.tiny_sizes import FULL, SLIDING


class TinyAssistant(TinyModel):
    def save_gguf(self, path, matrix_type="F32"):
        text = self.config["text_config"]
        layers = {name: values for name, values in self.tensors.items() if name.startswith("model.")}
        file = gemma4.to_gguf(TinyModel({key: value for key, value in text.items() if value is not None}, layers))
        file.architecture = "gemma4-assistant"
        file.keys["embedding_length_out"] = self.config["backbone_hidden_size"]
        file.keys["nextn_predict_layers"] = text["num_hidden_layers"]
        file.tensors |= {f"nextn.{name}": values for name, values in self.tensors.items() if "_projection" in name}
        return file.save(path, matrix_type)


def tiny_assistant(model, width=32, **config):
    """A random one for a tiny Gemma 4."""
    text = model.config | {"hidden_size": width, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    text |= {"num_kv_shared_layers": 3, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"use_double_wide_mlp": False, "enable_moe_block": False, "final_logit_softcapping": None}
    text["tie_word_embeddings"] = True
    layers = tiny_model(seed=1, **text).tensors
    tensors = {name: values for name, values in layers.items() if not re.search(r"self_attn\.[kv]_", name)}
    model_width, rng = model.config["hidden_size"], np.random.default_rng(2)
    for name, shape in {"pre": (width, 2 * model_width), "post": (model_width, width)}.items():
        tensors[f"{name}_projection.weight"] = rng.standard_normal(shape, np.float32) / shape[1] ** 0.5
    kind = text["model_type"].replace("_text", "_assistant")
    return TinyAssistant(
        {"model_type": kind, "text_config": text, "backbone_hidden_size": model_width, **config}, tensors
    )


def without_head(model):
    """A tiny Qwen3.5 with the same decoder."""
    headless = tiny_model(model.config["model_type"], mtp_num_hidden_layers=0)
    headless.tensors = {name: model.tensors[name] for name in headless.tensors}
    return headless


def head_alone(model, path):
    """Of a tiny Qwen3.5, as llama.cpp's converter writes it with --mtp."""
    file = to_gguf(model)
    file.tensors = {name: values for name, values in file.tensors.items() if not re.match(r"blk\.[0-4]\.", name)}
    return file.save(path)


def with_right_head(family, folder, slips=0.01):
    """A folder, and the properties that draft for it.

    The layers of model and head add only `slips` times their usual share. So both mostly look up what follows a token.
    """
    uncapped = {} if family.startswith("qwen") else {"final_logit_softcapping": None}  # as an assistant's logits are
    model = tiny_model(family, tie_word_embeddings=False, **uncapped)
    width, vocab_size = model.config["hidden_size"], model.config["vocab_size"]
    rng = np.random.default_rng(3)
    model.tensors["lm_head.weight"] = 2 * rng.standard_normal((vocab_size, width), np.float32) / width**0.5
    reads_the_token = np.eye(width, 2 * width) + slips * rng.standard_normal((width, 2 * width)) / width**0.5
    if family.startswith("qwen"):
        _weaken(model, r"(o|out|down)_proj", slips / 4)
        model.tensors["mtp.fc.weight"] = reads_the_token
        model.tensors["mtp.pre_fc_norm_embedding.weight"] *= 0
        model.tensors["mtp.norm.weight"] = model.tensors["model.norm.weight"]
        return model.save(folder), {"mtp": True}
    assistant = tiny_assistant(model, width)
    for each in (model, assistant):
        _weaken(each, r"post_\w+norm", slips)
    assistant.tensors["pre_projection.weight"] = reads_the_token
    assistant.tensors["model.embed_tokens.weight"] = model.tensors["lm_head.weight"]
    assistant.tensors["model.norm.weight"] = model.tensors["model.norm.weight"]
    return model.save(folder), {"draft_model": draft_model(assistant.save(folder / "assistant"))}


def _weaken(model, pattern, factor):
    model.tensors = {
        name: values * (factor if re.search(pattern, name) else 1) for name, values in model.tensors.items()
    }


def head_costs(row=0.0, head_pass=0.0):
    """An engine that is made within this has these costs. By default its head always drafts as deep as it may."""
    costs = SimpleNamespace(least_chance=lambda rows, length: row, head_pass=head_pass)
    return patch("relume.engine.engine.HeadCosts", lambda *arguments: costs)


def poison(engine: Engine):
    """Fill the caches with NaN, and each block again when it is freed."""

    def spoil(cache, block):
        if hasattr(cache, "blocks"):
            cache.blocks[block] = 0xFF
        else:
            (cache.block(block) if hasattr(cache, "block") else cache.slots[block]).fill_(np.nan)

    for pool in engine._cache.budget.pools:
        for block in range(pool.capacity):
            spoil(pool.storage.cache, block)

        def allocate(pool=pool, plain=pool.allocate):
            spoil(pool.storage.cache, block := plain())
            return block

        pool.allocate = allocate


class Guess(NamedTuple):
    tokens: list[int]  # that the sequence had
    drafts: list[int]  # before this one
    logits: np.ndarray


@contextmanager
def watching_guesses(choose=None):
    """Gives a list that fills with each `Guess`. `choose(place)` may say which token to draft at a place."""
    seen, drafts, plain = [], {}, SamplingJob.guess

    def guess(job, sequence, row, ahead):
        before = drafts[job] = drafts[job] if ahead else []
        seen.append(Guess(sequence.tokens[:], before[:], deepcopy(row)))
        token = choose(len(sequence.tokens) + ahead) if choose else plain(job, sequence, row, ahead)
        before.append(token)
        return token

    with patch.object(SamplingJob, "guess", guess):
        yield seen
