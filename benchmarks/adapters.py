"""What LoRA adapters of rank 16 on all linear modules cost: one alone, and four among 16 requests.

python benchmarks/adapters.py MODEL... [--threads N] [--rounds N] [--cpu-time]

The models must be like Llama. Two engines on the same weights, with adapters and without, take turns step by step,
so that a noisy host slows both alike. A cost is the median of the steps' ratios.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from relume import Adapter, AdapterConfig, GenerationConfig, SchedulerConfig
from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.engine.submission import Submission
from relume.loading.model import LoadedModel, load_model
from relume.loading.options import LoadOptions
from relume.models.decoder import DecoderConfig

RANK = 16
# A label, the requests, their adapters, the tokens of each prompt and answer, and the most that adapters may cost.
CASES = [("1 request", 1, 1, 512, 32, 0.1), ("16 requests, 4 adapters", 16, 4, 32, 12, 0.2)]


def random_adapter(config: DecoderConfig, seed: int) -> Adapter:
    rng, tensors, width = np.random.default_rng(seed), {}, config.width
    for index, layer in enumerate(config.stack.layers):
        queries, keys = (heads * layer.mixer.head_size for heads in (layer.mixer.heads, layer.mixer.kv_heads))
        inner = layer.feed_forward.inner_width
        attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
        dense = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        for block, shapes in {"self_attn": attention, "mlp": dense}.items():
            for role, (rows, columns) in shapes.items():
                for half, shape in {"A": (RANK, columns), "B": (rows, RANK)}.items():
                    name = f"model.layers.{index}.{block}.{role}_proj.lora_{half}.weight"
                    tensors[name] = rng.standard_normal(shape, np.float32) / 100
    with TemporaryDirectory() as folder:
        save_file(tensors, path := Path(folder, "adapter.safetensors"))
        return Adapter(path)


def race(
    model: LoadedModel, engines: list[Engine], choices: list[AdapterConfig], length: int, new: int, clock: Callable
) -> dict[str, list[list[float]]]:
    """For prompts and for decoding, each step's seconds without adapters and with them."""
    prompts = np.random.default_rng(0).integers(model.decoder.config.vocab_size, size=(len(choices), length)).tolist()
    for prompt, choice in zip(prompts, choices, strict=True):
        for engine, adapters in zip(engines, (None, choice), strict=True):
            config = GenerationConfig(max_new_tokens=new + 1, ignore_eos=True, adapters=adapters)
            last = engine.submit(Submission(prompt, config, text=False))
    steps = {"prompt": [], "decoding": []}
    while not last.done:
        steps["decoding" if last.stats.generated_tokens else "prompt"].append(pair := [])
        for engine in engines:
            started = clock()
            engine.step()
            pair.append(clock() - started)
    return steps


def measure(model: LoadedModel, rounds: int, clock: Callable) -> None:
    adapters = [AdapterConfig(random_adapter(model.decoder.config, seed)) for seed in range(4)]
    engines = [Engine(model, SchedulerConfig(max_num_batched_tokens=256), GraphCache()) for _ in range(2)]
    race(model, engines, adapters, 8, 1, clock)  # captures the graphs and brings the weights in
    print(f"{model.name} on {model.backend.describe()}")
    for label, requests, count, length, new, most in CASES:
        choices = [adapters[number % count] for number in range(requests)]
        races = [race(model, engines, choices, length, new, clock) for _ in range(rounds)]
        for phase, tokens in {"prompt": requests * length, "decoding": requests * new}.items():
            pairs = [pair for steps in races for pair in steps[phase]]
            plain, adapted = (rounds * tokens / sum(seconds) for seconds in zip(*pairs, strict=True))
            cost = statistics.median(with_them / without for without, with_them in pairs) - 1
            verdict = f"{'under' if cost < most else 'OVER'} {most:.0%}"
            print(f"  {label:24}{phase:9}{plain:8.1f} ->{adapted:8.1f} tokens/s {cost:+7.1%} ({verdict})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="one thread and its own time, for a busy machine")
    arguments = parser.parse_args()
    threads, clock = (1, time.thread_time) if arguments.cpu_time else (arguments.threads, time.perf_counter)
    for path in arguments.models:
        with TemporaryDirectory() as cache:  # only with one are the kernels tuned
            measure(load_model(path, LoadOptions(threads=threads, cache_dir=cache)), arguments.rounds, clock)


if __name__ == "__main__":
    main()
