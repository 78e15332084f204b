"""How close Relume's logits are to the references': python benchmarks/accuracy.py FOLDER [135M | 360M]

FOLDER is what models.py made. The text is the first 500 tokens of this project's licence.
"""

import sys
from pathlib import Path

import numpy as np

from relume import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.logits import llama_cpp_logits, load_transformers, relume_logits, transformers_logits

TOKENS = 500


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def divergence(truth: np.ndarray, logits: np.ndarray) -> float:
    """The mean KL divergence over the positions, in nats."""
    expected = log_softmax(truth)
    return float((np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1).mean())


def main(folder: Path, size: str = "135M") -> None:
    source, half = folder / f"SmolLM2-{size}-Instruct", folder / f"smol{size}-f16.gguf"
    text = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text(encoding="utf-8").split())
    tokens = Tokenizer(source).encode(text).input_ids.data[0, :TOKENS].tolist()
    best = transformers_logits(load_transformers(source), tokens).argmax(axis=1)
    for model in (source, half):
        equal = (relume_logits(model, tokens).argmax(axis=1) == best).mean()
        print(f"{model.name}: top token equals transformers' at {equal:.1%} of {len(tokens)} positions")

    truth = llama_cpp_logits(half, tokens, context=512)
    for kind in ("Q4_0", "Q4_K_M", "Q8_0"):
        model = folder / f"smol{size}-{kind}.gguf"
        ours = divergence(truth, relume_logits(model, tokens))
        theirs = divergence(truth, llama_cpp_logits(model, tokens, context=512))
        print(f"{model.name}: KL from F16 {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
