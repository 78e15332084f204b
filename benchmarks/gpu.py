"""Test and time an accelerator, on random weights and with no network: python benchmarks/gpu.py [--device CUDA]

On a new machine begin with `--only smoke`, which is short and needs only PyTorch, Triton and transformers.
`--tiny --device TORCH:CPU` does the same on toy shapes. That shows that this program works, and nothing about speed.
The exit status is 1 if a check fails or, at full size, a target is missed.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "src"))  # a bare checkout will do: this back end needs no build
os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from relume import GenerationConfig, RelumeError, SchedulerConfig  # noqa: E402
from relume.backends.backend import PackedRows  # noqa: E402
from relume.backends.devices import open_backend  # noqa: E402
from relume.engine.engine import Engine  # noqa: E402
from relume.engine.graph_cache import GraphCache  # noqa: E402
from relume.engine.replay import Chunk  # noqa: E402
from relume.engine.runner import Runner  # noqa: E402
from relume.engine.submission import Submission  # noqa: E402
from relume.formats.checkpoint import Checkpoint  # noqa: E402
from relume.formats.tensors import StoredTensor, TensorType  # noqa: E402
from relume.loading.model import LoadedModel  # noqa: E402
from relume.loading.quantize import quantize  # noqa: E402
from relume.loading.type_mix import target_types  # noqa: E402
from relume.models.decoder import Decoder  # noqa: E402
from relume.models.families import plan_model  # noqa: E402
from relume.types.metrics import LoadReport  # noqa: E402

KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
SMALL, LARGE = "Qwen3-0.6B", "Llama-3.1-8B"
SHAPES = {SMALL: (151_936, 1024, 3072, 28, 16, 8, 128), LARGE: (128_256, 4096, 14_336, 32, 32, 8, 128)}
TINY_SHAPE = (384, 64, 128, 2, 4, 2, 16)
CONTEXT = 1024
FORMS = {"BF16": None, "Q4_0": "q4_0"}
SMOKE_TOLERANCE = 0.15  # in standard deviations of the logits: room for BF16's rounding, and none for a wrong index


def model_config(name, tiny, **changes):
    shape = dict(zip(KEYS.split(), TINY_SHAPE if tiny else SHAPES[name], strict=True)) | changes
    kind = transformers.Qwen3Config if name == SMALL else transformers.LlamaConfig
    return kind(**shape, max_position_embeddings=CONTEXT, tie_word_embeddings=name == SMALL)


def random_model(config, backend, quantization=None):
    """Loaded with no file. Every matrix repeats one stock of random values, in device memory of its own."""
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    tensors = {}
    for name, like in parameters:
        data = np.ones(like.numel(), np.float32) if like.ndim == 1 else np.empty(like.numel(), np.uint16)
        kind = TensorType.F32 if like.ndim == 1 else TensorType.BF16
        tensors[name] = StoredTensor(name, kind, tuple(like.shape), data.view(np.uint8))
    plan = plan_model(Checkpoint("safetensors", config.to_dict(), tensors))

    values = np.random.default_rng(0).standard_normal((100_003, 32), np.float32) * 0.02
    stock = {kind: quantize(values, kind) for kind in (TensorType.Q4_0, TensorType.Q8_0)}
    stock[TensorType.BF16] = (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    weights, streamed = {name: backend.vector(vector) for name, vector in plan.vectors.items()}, 0
    weight_bytes = sum(vector.nbytes for vector in plan.vectors.values())
    for name, parts in plan.matrices.items():
        kind, columns = target_types(plan, name, quantization)[0], parts[0].columns
        rows = sum(part.rows for part in parts)
        data = np.resize(stock[kind], rows * kind.row_bytes(columns))
        weights[name] = backend.matrix([PackedRows(kind, rows, columns, data)])
        weight_bytes += data.size
        if name != "embedding" or "output" not in plan.matrices:  # a token reads one row of an untied embedding
            streamed += data.size
    decoder = Decoder(plan.config, weights, CONTEXT)
    return LoadedModel("random", decoder, backend, None, {}, LoadReport(), weight_bytes), streamed


def requests_for(config, count, tiny):
    """Prompts and answers of 32 to 256 tokens."""
    rng = np.random.default_rng(count)
    lengths = rng.integers(*((4, 13) if tiny else (32, 257)), (count, 2))
    return [(rng.integers(config.vocab_size, size=prompt).tolist(), int(answer)) for prompt, answer in lengths]


def engine_for(model, sequences, graphs):
    config = SchedulerConfig(max_num_batched_tokens=512, num_kv_blocks=sequences * 512 // 32)
    return Engine(model, config, graphs)


def serve(engine, requests, at_once):
    """Tokens a second, and the seconds of each step. A step ends with its tokens on the host."""
    waiting, running, steps, tokens = requests[::-1], [], [], 0
    started = perf_counter()
    while waiting or running:
        while waiting and len(running) < at_once:
            prompt, count = waiting.pop()
            running.append(
                engine.submit(Submission(prompt, GenerationConfig(max_new_tokens=count, ignore_eos=True), text=False))
            )
        before = perf_counter()
        engine.step()
        steps.append(perf_counter() - before)
        tokens += sum(request.stats.generated_tokens for request in running if request.done)
        running = [request for request in running if not request.done]
    assert tokens == sum(count for _, count in requests), "a request failed"
    return tokens / (perf_counter() - started), steps


def smoke(arguments, backend):
    """Two layers of each model, against float32 on the CPU, from another thread as in the server."""
    verdicts = []
    for name in SHAPES:
        config = model_config(name, arguments.tiny, num_hidden_layers=2)
        for form, quantization in FORMS.items():
            expected = smoke_logits(random_model(config, open_backend("TORCH:CPU"), quantization)[0], 0)
            model = random_model(config, backend, quantization)[0]
            for capacity, label in ((0, "op by op"), (2, "through graphs that get evicted")):
                with ThreadPoolExecutor(1) as thread:
                    logits = thread.submit(smoke_logits, model, capacity).result()
                distance = np.abs(logits - expected).max() / expected.std()
                claim = f"{name} in {form}, {label}, gives the CPU's logits (to {distance:.3f} standard deviations)"
                print(claim)
                verdicts.append((claim, distance < SMOKE_TOLERANCE))
    return verdicts


def smoke_logits(model, capacity):
    """Prompts, then batches of changing size, in the last blocks of a pool too large for 32-bit offsets."""
    block_bytes = sum(model.backend.block_bytes(group, 32) for group in model.decoder.cache_groups)
    blocks = max(64, (model.backend.free_memory() or 0) // 2 // block_bytes)
    runner = Runner(model.decoder, model.backend, GraphCache(capacity), [blocks], 32)
    tables = np.arange(blocks - 64, blocks).reshape(8, 8).tolist()
    lengths = [150, 3, 31, 64, 9, 1, 40, 17]
    passes = [[Chunk(range(length), 0, [table], 1) for length, table in zip(lengths, tables, strict=True)]]
    for step, size in enumerate((1, 1, 3, 8, 4, 2, 3, 7, 4, 1)):
        passes.append([Chunk([step + row], lengths[row], [tables[row]], 1) for row in range(size)])
        lengths[:size] = [length + 1 for length in lengths[:size]]
    return np.array([row.copy() for chunks in passes for row in runner.run(chunks)])


def run_tests(folder, arguments, backend):
    backend.free_memory()  # gives back what earlier parts left
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "src")]))
    environment = os.environ | {"RELUME_TEST_DEVICE": arguments.device, "PYTHONPATH": paths}
    command = [sys.executable, "-m", "pytest", "-q", "--maxfail=10", "-m", "not hub and not peer", folder]
    return [(f"{folder} passes", subprocess.run(command, cwd=ROOT, env=environment).returncode == 0)]


def one_sequence(arguments, backend):
    peak, speeds, shares = arguments.bandwidth or peak_bandwidth(backend.steps.device), {}, {}
    print(f"\nOne sequence, by the median step; the peak is {f'{peak:.0f} GB/s' if peak else 'unknown'}")
    for name in SHAPES:
        config = model_config(name, arguments.tiny)
        for form, quantization in FORMS.items():
            model, streamed = random_model(config, backend, quantization)
            engine = engine_for(model, 1, GraphCache(12))
            _, steps = serve(engine, [(list(range(64)), 16 if arguments.tiny else 256)], 1)
            speed = speeds[name, form] = 1 / statistics.median(steps[2:])
            rate = speed * streamed / 1e9
            shares[name, form] = rate / peak if peak else 0
            print(f"  {name:13}{form} {speed:9.1f} tokens/s {rate:8.1f} GB/s", f"{rate / peak:5.0%}" if peak else "")
            del model, engine
            gc.collect()
    share, gain = shares[LARGE, "BF16"], speeds[LARGE, "Q4_0"] / speeds[LARGE, "BF16"]
    return [
        (f"{LARGE} in BF16 reaches 60% of the peak ({f'{share:.0%}' if peak else 'give --bandwidth'})", share >= 0.6),
        (f"{LARGE} in Q4_0 is 1.5x as fast ({gain:.2f}x)", gain >= 1.5),
    ]


def peak_bandwidth(device):
    if device.type != "cuda":
        return None
    from triton.testing import get_dram_gbps

    return get_dram_gbps(device.index)


def many_requests(arguments, backend):
    config = model_config(SMALL, arguments.tiny)
    requests = requests_for(config, 256, arguments.tiny)
    engine = engine_for(random_model(config, backend)[0], len(requests), GraphCache(12))
    serve(engine, requests, len(requests))  # compiles and captures
    ours, _ = serve(engine, requests, len(requests))
    engine.close()
    theirs = transformers_speed(config, requests, backend.steps.device)
    print(f"\n256 requests at once, {SMALL} in BF16")
    print(f"  Relume       {ours:9.1f} tokens/s\n  transformers {theirs:9.1f} tokens/s")
    return [(f"256 requests run at 3x transformers' generate ({ours / theirs:.2f}x)", ours >= 3 * theirs)]


def transformers_speed(config, requests, device):
    """The better of one padded batch, and four that group answers of like length. Only wanted tokens count."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for every length, and that would be timed
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None

    def generate(batch):
        width, count = max(len(prompt) for prompt, _ in batch), max(count for _, count in batch)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in batch], device=device)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0).cpu()
        assert output.shape[1] == width + count

    generate([(prompt, 4) for prompt, _ in requests])
    ordered, seconds = sorted(requests, key=lambda request: request[1]), []
    for size in (len(ordered), len(ordered) // 4):
        started = perf_counter()
        for first in range(0, len(ordered), size):
            generate(ordered[first : first + size])
        seconds.append(perf_counter() - started)
    return sum(count for _, count in requests) / min(seconds)


def graph_capacities(arguments, backend):
    config = model_config(SMALL, arguments.tiny)
    model, requests, speeds = random_model(config, backend)[0], requests_for(config, 128, arguments.tiny), {}
    serve(engine_for(model, 8, GraphCache(12)), requests, 8)  # compiles; the captures below are timed
    print(f"\n128 requests, 8 at a time, {SMALL} in BF16")
    for capacity in (0, 1, 12, 32):
        graphs = GraphCache(capacity)
        speeds[capacity], _ = serve(engine_for(model, 8, graphs), requests, 8)
        label = f"capacity {capacity}" if capacity else "graphs off"
        print(f"  {label:13}{speeds[capacity]:9.1f} tokens/s {graphs.captures:5} captures")
    gain = speeds[12] / speeds[0]
    return [(f"graphs give 1.3x ({gain:.2f}x at the default capacity)", gain >= 1.3)]


CHECKS = {
    "smoke": smoke,
    "backend": partial(run_tests, "tests/backends/torch"),
    "models": partial(run_tests, "tests/models"),
    "pipelines": partial(run_tests, "tests/pipelines"),
}
PARTS = CHECKS | {"decoding": one_sequence, "throughput": many_requests, "graphs": graph_capacities}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="CUDA")
    parser.add_argument("--tiny", action="store_true", help="toy shapes, with no targets")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--bandwidth", type=float, help="the device's peak in GB/s; a CUDA card tells its own")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # a run that is cut short keeps what it has found
    try:
        backend = open_backend(arguments.device)
    except RelumeError as error:
        parser.error(str(error))
    if not hasattr(backend, "steps"):
        parser.error('this times the PyTorch back end: use "CUDA", "NPU" or "TORCH:CPU"')
    print(f"{backend.describe()}, transformers {transformers.__version__}{', toy shapes' * arguments.tiny}")

    verdicts = []
    for name in arguments.only:
        started = perf_counter()
        try:
            found = PARTS[name](arguments, backend)
            verdicts += found if name in CHECKS or not arguments.tiny else []
        except Exception:  # the other parts may still have something to tell
            traceback.print_exc()
            verdicts.append((f"the part {name!r} runs to its end", False))
        print(f"The part {name!r} took {perf_counter() - started:.0f} s")
    print()
    for claim, holds in verdicts:
        print(f"{'met   ' if holds else 'MISSED'} {claim}")
    return not all(holds for _, holds in verdicts)


if __name__ == "__main__":
    sys.exit(main())
