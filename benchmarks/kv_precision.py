"""What an 8-bit KV cache gains in a long context: python benchmarks/kv_precision.py MODEL [TOKENS]

The two caches take turns step by step, so that a noisy host slows both alike.
"""

import random
import sys
from time import perf_counter

import relume

NEW_TOKENS, STEP_TOKENS = 64, 256


def main(model: str, tokens: str = "16000") -> None:
    prompt = random.Random(0).choices(range(100, 30_000), k=int(tokens))
    config = relume.GenerationConfig(max_new_tokens=NEW_TOKENS + 1, ignore_eos=True)
    blocks = (len(prompt) + NEW_TOKENS) // 32 + 2
    scheduler = relume.SchedulerConfig(max_num_batched_tokens=STEP_TOKENS, num_kv_blocks=blocks)
    pipelines = {
        kind: relume.ContinuousBatchingPipeline(model, scheduler, "CPU", {"KV_CACHE_PRECISION": kind})
        for kind in ("f16", "u8")
    }
    handles = [pipeline.add_request(0, prompt, config) for pipeline in pipelines.values()]
    seconds: dict[str, list[float]] = {kind: [] for kind in pipelines}
    while pipelines["f16"].has_non_finished_requests():
        for kind, pipeline in pipelines.items():
            began = perf_counter()
            pipeline.step()
            seconds[kind].append(perf_counter() - began)
    for (kind, steps), handle in zip(seconds.items(), handles, strict=True):
        if len(handle.read_all()[0].generated_ids) != NEW_TOKENS + 1:
            raise SystemExit("the prompt does not fit in the model's context")
        prompt_rate, rate = len(prompt) / sum(steps[:-NEW_TOKENS]), NEW_TOKENS / sum(steps[-NEW_TOKENS:])
        size = pipelines[kind].get_metrics().cache_size_in_bytes / 2**20
        print(f"{kind}: prompt {prompt_rate:.1f} tokens/s, decode {rate:.1f} tokens/s, cache {size:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
