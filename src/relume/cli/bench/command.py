"""`relume bench`: how fast a model runs on this machine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Option

from relume.cli.options import ModelArgument, ModelOptions, with_option_groups
from relume.cli.terminal import show_answer
from relume.types.scheduler_config import SchedulerConfig
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.backends.cpu.processor import Processor
    from relume.cli.bench.loads import Timing


@with_option_groups
def bench(
    model: ModelArgument,
    *,
    prompt_tokens: Annotated[int, Option(help="The length of the timed prompt.", min=1)] = 512,
    new_tokens: Annotated[int, Option(help="How many decoding steps are timed.", min=1)] = 64,
    sequences: Annotated[int, Option(help="How many sequences the batch has.", min=1, max=256)] = 16,
    clients: Annotated[
        int | None, Option(help="Also time this many clients at once, who share the prompt.", min=1, max=256)
    ] = None,
    rounds: Annotated[int, Option(help="Each figure is the median of this many runs.", min=1)] = 3,
    profile: Annotated[bool, Option("--profile", help="Show the time in each kernel.")] = False,
    options: ModelOptions,
) -> None:
    """Measure prompt, decoding and batch rates on random tokens."""
    from relume.backends.cpu.limits import measure_bandwidth, measure_peak
    from relume.backends.cpu.operands import main_runs
    from relume.cli.bench.loads import SHORT_PROMPT, Loads
    from relume.cli.bench.work import bytes_a_token, multiply_adds_a_token
    from relume.engine.engine import Engine
    from relume.engine.graph_cache import GraphCache
    from relume.loading.model import load_model
    from relume.runtime.properties import read_properties

    speculates = options.draft_model or options.prompt_lookup or options.mtp
    require(not speculates, "random tokens cannot show what speculation gains")
    properties = read_properties([], [], options.properties())
    loaded, adapters = load_model(model, properties.load), properties.adapters
    options.report(loaded.report)
    processor: Processor | None = getattr(loaded.backend, "processor", None)
    require(processor is not None or not profile, "--profile shows the native kernels; leave it out on this device")
    longest, context = max(prompt_tokens, SHORT_PROMPT + new_tokens) + 1, loaded.decoder.context_length
    if clients:
        longest = prompt_tokens + SHORT_PROMPT + new_tokens
    require(longest <= context, f"this needs {longest} tokens of context, but there are {context}; ask for fewer")
    graphs = GraphCache()

    def start(config: SchedulerConfig) -> tuple[Engine, Loads]:
        config.cache_size = options.kv_cache_size or 0
        engine = Engine(loaded, config, graphs)
        loads = Loads(engine, loaded.decoder.config.vocab_size, adapters, processor if profile else None)
        loads.decoding(1, 1)  # captures the graph and brings the weights in
        return engine, loads

    def measure(load: Callable[..., "Timing"], *sizes: int) -> "Timing":
        return sorted((load(*sizes) for _ in range(rounds)), key=lambda timing: timing.rate)[rounds // 2]

    def show(label: str, timing: "Timing", remark: str) -> None:
        show_answer(f"{label:8}{timing.rate:9.1f} tokens/s  {remark}\n")
        if profile:
            shares = sorted(timing.kernels.items(), key=lambda item: -item[1])
            for name, seconds in [*shares, ("Python", timing.seconds - sum(timing.kernels.values()))]:
                show_answer(f"    {name:16}{seconds * 1000:9.1f} ms {seconds / timing.seconds:6.1%}\n")

    show_answer(f"{loaded.name} on {loaded.backend.describe()}\n")
    if processor:
        show_answer(f"{'tuned' if processor.tuned else 'default':8}{processor.tuning.describe()}\n")
    engine, loads = start(SchedulerConfig(max_num_batched_tokens=4096))
    prompt, remark = measure(loads.prompt, prompt_tokens), f"{prompt_tokens} tokens"
    if processor:
        done = prompt.rate * multiply_adds_a_token(loaded)
        peak = measure_peak(processor, main_runs(loaded.decoder.weights.values())[0].type)
        remark += f": {done / 1e9:.0f} billion multiply-adds/s, {done / peak:.0%} of the cores' {peak / 1e9:.0f}"
    show("prompt", prompt, remark)
    decoding = measure(loads.decoding, 1, new_tokens)
    remark = "one sequence"
    if processor:
        read, limit = decoding.rate * bytes_a_token(loaded), measure_bandwidth(processor)
        remark += f": weights read at {read / 1e9:.1f} GB/s, {read / limit:.0%} of memory's {limit / 1e9:.1f} GB/s"
    show("decode", decoding, remark)
    show("batch", measure(loads.decoding, sequences, new_tokens), f"{sequences} sequences")
    if clients:
        engine.close()
        engine, loads = start(SchedulerConfig(enable_prefix_caching=True))  # as the server's
        served = measure(loads.clients, clients, prompt_tokens, new_tokens)
        show("clients", served, _describe_clients(served, prompt_tokens))
    counts = f"hits: {graphs.hits}, captures: {graphs.captures}, evictions: {graphs.evictions}"
    show_answer(f"{'graphs':8}{counts}; the graph cache holds at most {graphs.capacity}\n")


def _describe_clients(timing: "Timing", shared: int) -> str:
    from statistics import median

    waits = [stats.steps[0].ended - stats.arrived for stats in timing.requests]
    cached = sum(stats.cached_tokens for stats in timing.requests)
    return (
        f"{len(waits)} at once, sharing {shared} tokens: "
        f"{cached / sum(stats.prompt_tokens for stats in timing.requests):.0%} of the prompts cached, "
        f"first token after {median(waits):.2f} s (median) to {max(waits):.2f} s"
    )
