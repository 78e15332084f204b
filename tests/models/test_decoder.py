"""The inputs that text alone never exercises: picture rows, and three different positions."""

import numpy as np

from relume.backends.ops import Batch
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from tests.support.logits import BLOCK_SIZE, DEVICE, distance
from tests.support.tiny_models import tiny_model

TOKENS = np.arange(10, 30, dtype=np.int32)
INDICES = np.arange(len(TOKENS), dtype=np.int32)
TEXT_POSITIONS = np.stack([INDICES] * 3, axis=1)


def logits(folder, tokens=TOKENS, positions=TEXT_POSITIONS, pictures=()):
    loaded = load_model(folder, LoadOptions(device=DEVICE, threads=1))
    caches = [loaded.backend.cache(group, 1, BLOCK_SIZE) for group in loaded.decoder.cache_groups]
    tables = [np.zeros(1, np.int32)] * len(caches)
    batch = Batch(tokens, positions, INDICES, INDICES, INDICES, np.zeros_like(INDICES), tables, *pictures)

    def forward(ops, *inputs):
        return loaded.decoder.forward(ops, Batch.unflatten(batch.present(), inputs), caches)

    return loaded.backend.run(forward, batch.flatten()).copy()


def test_picture_rows_replace_embeddings_after_their_scaling(tmp_path):
    model = tiny_model("gemma3_text")
    model.save(tmp_path)
    rows = np.array([3, 4, 9], np.int32)
    pictures = model.tensors["model.embed_tokens.weight"][TOKENS[rows]] * 8  # the root of the width
    placeholders = TOKENS.copy()
    placeholders[rows] = 0
    assert np.array_equal(logits(tmp_path, placeholders, pictures=(rows, pictures)), logits(tmp_path))


def test_mrope_is_that_of_qwen2_vl(tmp_path):
    import torch
    from transformers import Qwen2VLTextConfig, Qwen2VLTextModel

    model = tiny_model("qwen2", rope_scaling={"rope_type": "default", "mrope_section": [2, 3, 3]})
    model.save(tmp_path)
    reference = Qwen2VLTextModel(Qwen2VLTextConfig(**{k: v for k, v in model.config.items() if k != "model_type"}))
    reference.load_state_dict({name.removeprefix("model."): torch.tensor(v) for name, v in model.tensors.items()})
    positions = np.random.default_rng(0).integers(0, 200, (len(TOKENS), 3), np.int32)
    hidden = reference(torch.tensor(TOKENS[None]), position_ids=torch.tensor(positions.T[:, None])).last_hidden_state
    expected = hidden[0].detach().numpy() @ model.tensors["model.embed_tokens.weight"].T
    assert distance(logits(tmp_path, positions=positions), expected) < 0.02
