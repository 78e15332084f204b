"""Embedding and reranking against sentence-transformers and ONNX Runtime: speed, and how alike the results are.

    python benchmarks/embeddings.py [--threads N] [--rounds N] [--texts N] [--cpu-time] [MODEL ...]

The texts are runs of 3 to 200 words from this project's docs, mostly short. Each engine gets them all in one call,
with tokenising; the peers sort them by length into batches. The engines take turns, and each one's best round counts.
Larger models get fewer texts, so that the defaults take about three minutes on two cores.
It needs the `benchmarks` dependency group.
"""

import argparse
import io
import random
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import sentence_transformers
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

import relume

# Each with its share of the texts.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": 1.0,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 0.2,
    "sentence-transformers/all-mpnet-base-v2": 0.1,
}
QUERY = "How is a model's cache kept on disk?"
BATCH = 8  # the peers pad less than with the usual 32, and their activations stay in the caches

Engine = Callable[[list[str]], np.ndarray]


def make_texts(count: int) -> list[str]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = re.findall(r"[A-Za-z']+[.,]?", " ".join(page.read_text() for page in pages))
    draw = random.Random(0)
    lengths = [min(max(round(draw.lognormvariate(3.6, 0.9)), 3), 200) for _ in range(count)]
    return [" ".join(words[(start := draw.randrange(len(words) - length)) : start + length]) for length in lengths]


def ours(model: str, reranks: bool, **options: object) -> Engine:
    if not reranks:
        embedder = relume.TextEmbeddingPipeline(model, truncate=True, **options)
        return lambda texts: np.array(embedder.embed_documents(texts))
    reranker = relume.TextRerankPipeline(model, truncate=True, top_n=1 << 30, **options)
    return lambda texts: np.array([score for _, score in sorted(reranker.rerank(QUERY, texts))])


def peers(model: str, reranks: bool, threads: int) -> dict[str, Engine]:
    torch.set_num_threads(threads)
    peer = (sentence_transformers.CrossEncoder if reranks else sentence_transformers.SentenceTransformer)(
        model, device="cpu"
    )

    def with_torch(texts: list[str]) -> np.ndarray:
        if reranks:
            return peer.predict([(QUERY, text) for text in texts], batch_size=BATCH, activation_fn=torch.nn.Sigmoid())
        return peer.encode(texts, batch_size=BATCH)

    if not (graph := find_onnx(model)):
        kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
        example = peer.tokenizer(["a", "a longer one"], padding=True, return_tensors="pt")
        graph = to_onnx(kind.from_pretrained(model, attn_implementation="eager"), dict(example))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def run_batch(texts: list[str]) -> np.ndarray:
        sides = ([QUERY] * len(texts), texts) if reranks else (texts,)
        batch = peer.tokenizer(
            *sides, padding=True, truncation=True, max_length=peer.max_seq_length, return_tensors="np"
        )
        rows = session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})[0]
        if reranks:
            return 1 / (1 + np.exp(-rows[:, 0]))
        sums = np.einsum("bt,btw->bw", batch["attention_mask"].astype(np.float32), rows)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def with_onnx(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        batches = [[texts[index] for index in order[at : at + BATCH]] for at in range(0, len(texts), BATCH)]
        return np.concatenate([run_batch(batch) for batch in batches])[np.argsort(order)]

    return {"sentence-transformers": with_torch, "ONNX Runtime": with_onnx}


def to_onnx(model: torch.nn.Module, example: dict[str, torch.Tensor]) -> bytes:
    """For a model whose repository has no ONNX file."""

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    axes, file = {name: {0: "texts", 1: "tokens"} for name in example}, io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        inputs = tuple(example.values())
        torch.onnx.export(FirstOutput().eval(), inputs, file, input_names=[*example], dynamic_axes=axes, dynamo=False)
    return file.getvalue()


def find_onnx(model: str) -> str | None:
    for repository in (model, "Xenova/" + model.partition("/")[2]):
        try:
            return hf_hub_download(repository, "onnx/model.onnx")
        except (HfHubHTTPError, LocalEntryNotFoundError):
            continue
    return None


def agreement(found: np.ndarray, expected: np.ndarray) -> str:
    """An embedder's ranking is that of the texts by their likeness to the first."""
    if found.ndim == 1:
        alike = f"scores within {np.abs(found - expected).max():.1e}"
    else:
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
        alike, found, expected = f"least cosine {cosines.min():.7f}", found @ found[0], expected @ expected[0]
    same = (np.argsort(-found)[:10] == np.argsort(-expected)[:10]).sum()
    return f"{alike}, {same} of the best 10 in place"


def race(model: str, texts: list[str], threads: int, rounds: int, clock: Callable[[], float]) -> None:
    print(f"{model}: {len(texts)} texts, {threads} threads")
    reranks = model.startswith("cross-encoder/") or "rerank" in model.lower()
    others = peers(model, reranks, threads)
    engines = others | {
        "Relume": ours(model, reranks, threads=threads),
        "Relume q8_0": ours(model, reranks, threads=threads, quantize="q8_0"),
    }
    seconds, results = dict.fromkeys(engines, np.inf), {}
    for engine in engines.values():
        engine(texts[:16])
    for _ in range(rounds):
        for name, engine in engines.items():
            started = clock()
            results[name] = engine(texts)
            seconds[name] = min(seconds[name], clock() - started)
    best_peer = min(seconds[name] for name in others)
    for name, spent in seconds.items():
        alike = agreement(results[name], results["sentence-transformers"])
        print(
            f"  {name:22} {len(texts) / spent:7.1f} texts/s  {best_peer / spent:.2f}x the faster peer  {alike}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for model in arguments.models:
        texts = make_texts(max(round(arguments.texts * MODELS.get(model, 1)), 10))
        race(model, texts, arguments.threads, arguments.rounds, clock)


if __name__ == "__main__":
    main()
