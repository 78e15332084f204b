"""Why a mixture of experts can differ from transformers at a position, by far more than any rounding.

Keys and values are cached as F16. Where two experts all but tie, that rounding decides between them.
"""

import numpy as np
import pytest
from transformers.models.mixtral import modeling_mixtral

from tests.support.logits import DEVICE, distance, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import VOCAB_SIZE

TOLERANCE = 0.02  # as for every family
# Found by search. Its tie is in the last layer, so that no later position feels it.
SEED, POSITION = 121, 54


def logits_and_last_routers(model, tokens):
    seen = []
    with model.model.layers[-1].mlp.gate.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[0])):
        return transformers_logits(model, tokens), seen[0].numpy()


def chosen(router_logits):
    return np.sort(np.argsort(router_logits)[:, -2:])


@pytest.mark.skipif(DEVICE != "CPU", reason="other devices round in other places")
def test_the_caches_rounding_flips_a_near_tie_in_transformers_too(tmp_path, monkeypatch):
    tokens = np.random.default_rng(SEED).integers(0, VOCAB_SIZE, 60).tolist()
    folder = tiny_model("mixtral", SEED).save(tmp_path)
    ours, model = relume_logits(folder, tokens), load_transformers(folder)
    exact, exact_routers = logits_and_last_routers(model, tokens)
    attend = modeling_mixtral.eager_attention_forward

    def attend_to_f16(module, queries, keys, values, *args, **options):
        return attend(module, queries, keys.half().float(), values.half().float(), *args, **options)

    monkeypatch.setattr(modeling_mixtral, "eager_attention_forward", attend_to_f16)
    rounded, rounded_routers = logits_and_last_routers(model, tokens)

    differing = np.abs(ours - exact).max(axis=1) > TOLERANCE * exact.std()
    flipped = (chosen(exact_routers) != chosen(rounded_routers)).any(axis=1)
    assert np.flatnonzero(differing).tolist() == np.flatnonzero(flipped).tolist() == [POSITION]
    third, second = np.sort(exact_routers[POSITION])[-3:-1]
    assert second - third < 1e-4
    assert distance(ours, rounded) < TOLERANCE
