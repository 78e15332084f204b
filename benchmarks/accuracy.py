"""How close Relume's logits are to the references': python benchmarks/accuracy.py FOLDER [SIZE [PASSAGES]]

FOLDER is what models.py made, and SIZE is 135M, 360M or 1.7B. The passages, of 500 tokens each, are from this project's
licence. The truth is transformers in float32.
"""

import sys
from collections.abc import Callable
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


def main(folder: Path, size: str = "135M", count: str = "4") -> None:
    source = folder / f"SmolLM2-{size}-Instruct"
    text = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text(encoding="utf-8").split())
    passages = Tokenizer(source).encode(text).input_ids.data[0, : int(count) * TOKENS].reshape(-1, TOKENS).tolist()

    def over_passages(logits: Callable[..., np.ndarray], model: object, **options: object) -> np.ndarray:
        return np.concatenate([logits(model, tokens, **options) for tokens in passages])

    truth = over_passages(transformers_logits, load_transformers(source))

    def report(label: str, logits: np.ndarray) -> float:
        equal, error = (logits.argmax(axis=1) == truth.argmax(axis=1)).mean(), divergence(truth, logits)
        print(f"{label}: KL {error:.3g}, top token equal at {equal:.1%} of {len(truth)} positions", flush=True)
        return error

    report("safetensors", over_passages(relume_logits, source))
    report("safetensors, precision f32", over_passages(relume_logits, source, precision="f32"))
    report("the same with a u8 KV cache", over_passages(relume_logits, source, precision="f32", kv_cache_type="u8"))
    for kind in ("f16", "BF16", "Q8_0", "Q4_K_M", "IQ4_XS", "Q4_0"):
        if (model := folder / f"smol{size}-{kind}.gguf").exists():
            ours = report(f"{kind}, Relume", over_passages(relume_logits, model))
            theirs = report(f"{kind}, llama.cpp", over_passages(llama_cpp_logits, model, context=512))
            print(f"{kind}: ratio {ours / theirs:.2f}")
            if kind == "Q4_K_M":
                report(f"{kind} with a u8 KV cache", over_passages(relume_logits, model, kv_cache_type="u8"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
