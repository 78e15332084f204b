"""A first and a later start by stage, and decoding with graphs on and off: python benchmarks/loading.py MODEL

Each start is a new process that loads the model and generates one token. The file is in the system's cache.
"chat" is a later start whose prompt goes through the chat template, and whose answer is streamed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

import relume

ROUNDS = 3
STARTS = ("first", "later", "chat")
START = """
import json, resource, sys, relume
pipeline = relume.LLMPipeline(sys.argv[1], cache_dir=sys.argv[2])
if sys.argv[3] == "chat":
    pipeline.generate("Why is the sky blue?", max_new_tokens=1, streamer=lambda text: None)
else:
    pipeline.generate("Hello", max_new_tokens=1, apply_chat_template=False)
report = pipeline.get_metrics().load_report
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps(report.stages | {"whole load": report.total, "peak MiB": peak}))
"""


def start(model: str, cache: str, kind: str) -> dict[str, float]:
    began = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", START, model, cache, kind], check=True, capture_output=True).stdout
    return json.loads(output) | {"process": (time.perf_counter() - began) * 1000}


def decoding_rate(pipeline: relume.LLMPipeline) -> float:
    return pipeline.generate([[100] * 8], max_new_tokens=33, ignore_eos=True).perf_metrics.get_throughput().mean


def main(model: str) -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append({kind: start(model, cache, kind) for kind in STARTS})
    print(f"{'ms':12}" + "".join(f"{kind:>10}" for kind in STARTS))
    for stage in rounds[0]["first"]:
        medians = (statistics.median(each[kind].get(stage, 0) for each in rounds) for kind in STARTS)
        print(f"{stage:12}" + "".join(f"{median:10.1f}" for median in medians))
    for label, capacity in (("on", 12), ("off", 0)):
        with relume.LLMPipeline(model, graph_cache_capacity=capacity) as pipeline:
            print(f"graphs {label}: {statistics.median(decoding_rate(pipeline) for _ in range(ROUNDS)):.1f} tokens/s")


if __name__ == "__main__":
    main(sys.argv[1])
