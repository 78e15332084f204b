"""Digests of all that shapes a block's bits beside the prompt. Blocks are found only under the same ones."""

from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_128

from relume.backends.backend import Exact
from relume.loading.model import LoadedModel

if TYPE_CHECKING:
    from relume.loading.vision import LoadedTower

# The code between a model's converted weights and its blocks. A table of n-grams is read from the model's own files.
_MODEL_CODE = (
    "backends/*.py",
    "backends/cpu/*.py",
    "engine/*.py",
    "models/**/*.py",
    "formats/*.py",
    "loading/ngram*.py",
)
_PICTURE_CODE = ("prompts/picture*.py",)


def models_key(models: list[LoadedModel], block_size: int) -> bytes | None:
    """None if the bits could differ in another process. Adapters are in each sequence's first digest."""
    facts: list[object] = [_code_digest(_MODEL_CODE), np.__version__, block_size]
    for model in models:
        if not (model.weights_key and isinstance(model.backend, Exact)):
            return None
        # The context chooses LongRoPE's factors. The groups have the KV type.
        facts += model.weights_key, model.backend.arithmetic(), model.decoder.context_length, model.decoder.cache_groups
    return _digest(facts)


def tower_key(tower: "LoadedTower") -> bytes | None:
    """As `models_key`. A picture's content and scaling are part of the prompt."""
    import PIL

    if not (tower.weights_key and isinstance(tower.backend, Exact)):
        return None
    return _digest([_code_digest(_PICTURE_CODE), PIL.__version__, tower.weights_key, tower.backend.arithmetic()])


def _digest(facts: list[object]) -> bytes:
    return blake2b(repr(facts).encode(), digest_size=16).digest()


@cache
def _code_digest(patterns: tuple[str, ...]) -> str:
    """Of the files themselves, since nobody would remember to raise a version for each change of a bit."""
    package, digest = Path(__file__).parents[3], xxh3_128()
    for pattern in patterns:
        for path in sorted(map(str, package.glob(pattern))):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()
