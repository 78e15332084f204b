"""`relume bench`: how fast a model runs on this machine."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from typer import Option

from relume.cli.options import ModelArgument, ModelOptions, with_option_groups
from relume.cli.terminal import show_answer
from relume.types.adapters import AdapterConfig
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.backends.cpu.operands import CpuMatrix
    from relume.backends.cpu.processor import Processor
    from relume.engine.engine import Engine
    from relume.loading.model import LoadedModel

SHORT_PROMPT = 8


@dataclass
class _Timing:
    tokens: int = 0
    seconds: float = 0.0
    kernels: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@with_option_groups
def bench(
    model: ModelArgument,
    *,
    prompt_tokens: Annotated[int, Option(help="The length of the timed prompt.", min=1)] = 512,
    new_tokens: Annotated[int, Option(help="How many decoding steps are timed.", min=1)] = 64,
    sequences: Annotated[int, Option(help="How many sequences the batch has.", min=1, max=256)] = 16,
    rounds: Annotated[int, Option(help="Each figure is the median of this many runs.", min=1)] = 3,
    profile: Annotated[bool, Option("--profile", help="Show the time in each kernel.")] = False,
    options: ModelOptions,
) -> None:
    """Measure prompt, decoding and batch rates on random tokens."""
    from relume.backends.cpu.limits import measure_bandwidth, measure_peak
    from relume.backends.cpu.operands import main_runs
    from relume.engine.engine import Engine
    from relume.engine.graph_cache import GraphCache
    from relume.loading.model import load_model
    from relume.runtime.properties import read_properties
    from relume.types.scheduler_config import SchedulerConfig

    speculates = options.draft_model or options.prompt_lookup or options.mtp
    require(not speculates, "random tokens cannot show what speculation gains")
    properties = read_properties([], [], options.properties())
    loaded, adapters = load_model(model, properties.load), properties.adapters
    options.report(loaded.report)
    processor: Processor | None = getattr(loaded.backend, "processor", None)
    require(processor is not None or not profile, "--profile shows the native kernels; leave it out on this device")
    longest, context = max(prompt_tokens, SHORT_PROMPT + new_tokens) + 1, loaded.decoder.context_length
    require(longest <= context, f"this needs {longest} tokens of context, but there are {context}; ask for fewer")
    engine = Engine(
        loaded, SchedulerConfig(max_num_batched_tokens=4096, cache_size=options.kv_cache_size or 0), GraphCache()
    )

    def measure(count: int, length: int, steps: int) -> _Timing:
        profiled = processor if profile else None
        timings = [_run(engine, loaded, adapters, profiled, count, length, steps) for _ in range(rounds)]
        return sorted(timings, key=lambda timing: timing.rate)[rounds // 2]

    def show(label: str, timing: _Timing, remark: str) -> None:
        show_answer(f"{label:8}{timing.rate:9.1f} tokens/s  {remark}\n")
        if profile:
            shares = sorted(timing.kernels.items(), key=lambda item: -item[1])
            for name, seconds in [*shares, ("Python", timing.seconds - sum(timing.kernels.values()))]:
                show_answer(f"    {name:16}{seconds * 1000:9.1f} ms {seconds / timing.seconds:6.1%}\n")

    show_answer(f"{loaded.name} on {loaded.backend.describe()}\n")
    if processor:
        show_answer(f"{'tuned' if processor.tuned else 'default':8}{processor.tuning.describe()}\n")
    _run(engine, loaded, adapters, None, 1, SHORT_PROMPT, 1)  # captures the graph and brings the weights in
    prompt, remark = measure(1, prompt_tokens, 0), f"{prompt_tokens} tokens"
    if processor:
        done = prompt.rate * _multiply_adds_a_token(loaded)
        peak = measure_peak(processor, main_runs(loaded.decoder.weights.values())[0].type)
        remark += f": {done / 1e9:.0f} billion multiply-adds/s, {done / peak:.0%} of the cores' {peak / 1e9:.0f}"
    show("prompt", prompt, remark)
    decoding = measure(1, SHORT_PROMPT, new_tokens)
    remark = "one sequence"
    if processor:
        read, limit = decoding.rate * _bytes_a_token(loaded), measure_bandwidth(processor)
        remark += f": weights read at {read / 1e9:.1f} GB/s, {read / limit:.0%} of memory's {limit / 1e9:.1f} GB/s"
    show("decode", decoding, remark)
    show("batch", measure(sequences, SHORT_PROMPT, new_tokens), f"{sequences} sequences")


def _run(
    engine: "Engine",
    model: "LoadedModel",
    adapters: AdapterConfig | None,
    profiled: "Processor | None",
    count: int,
    length: int,
    steps: int,
) -> _Timing:
    """Time `count` prompts or, with `steps`, the decoding once they are all computed."""
    import numpy as np

    from relume.engine.submission import Submission
    from relume.types.generation_config import GenerationConfig

    prompts = np.random.default_rng(0).integers(model.decoder.config.vocab_size, size=(count, length)).tolist()
    config = GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True, adapters=adapters)
    requests = [engine.submit(Submission(prompt, config, text=False)) for prompt in prompts]
    while steps and not all(request.stats.generated_tokens or request.done for request in requests):
        engine.step()
    timing, before = _Timing(), sum(request.stats.computed_tokens for request in requests)
    if profiled:
        profiled.kernel_seconds = timing.kernels
    started = perf_counter()
    while engine.has_unfinished():
        engine.step()
    timing.seconds = perf_counter() - started
    if profiled:
        profiled.kernel_seconds = None
    for request in requests:
        require(not request.reason, request.reason)
    timing.tokens = sum(request.stats.computed_tokens for request in requests) - before
    return timing


def _bytes_a_token(model: "LoadedModel") -> float:
    return sum(matrix.bytes * share for _, matrix, share in _used_matrices(model))


def _multiply_adds_a_token(model: "LoadedModel") -> float:
    """Of a prompt's matrix products. Few of its tokens go through the last layers, so those are not counted."""
    counted = tuple(f"layers.{index}." for index in range(model.decoder.config.stack.last_storing))
    return sum(
        matrix.rows * matrix.columns * share
        for name, matrix, share in _used_matrices(model)
        if name.startswith(counted)
    )


def _used_matrices(model: "LoadedModel") -> Iterator[tuple[str, "CpuMatrix", float]]:
    """Those that a token is multiplied with, and how much of each."""
    from relume.backends.cpu.operands import CpuMatrix

    weights, experts = model.decoder.weights, model.decoder.config.stack.mixture
    share_of_experts = experts.used / experts.count if experts else 1
    looked_up = {"positions", "layer_embedding", "embedding" if "output" in weights else None}
    for name, matrix in weights.items():
        if isinstance(matrix, CpuMatrix) and name not in looked_up:
            yield name, matrix, share_of_experts if ".experts." in name else 1
