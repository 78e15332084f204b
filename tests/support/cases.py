"""The cases that `tests/support/families` names, and what transformers makes of them."""

from functools import cache
from tempfile import TemporaryDirectory

import numpy as np

from tests.support import families
from tests.support.logits import load_transformers, transformers_logits
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import VOCAB_SIZE

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 80).tolist()
TOLERANCE = 0.02


def build(case):
    """`case` may also be a plain model_type."""
    model_type, config = (families.merged("VARIANTS") | families.merged("HF_ONLY")).get(case, (case, {}))
    return tiny_model(model_type, **config)


@cache
def expected(case):
    with TemporaryDirectory() as folder:
        return transformers_logits(load_transformers(build(case).save(folder)), TOKENS)
