"""A first and a later start by stage, and decoding with graphs on and off: python benchmarks/loading.py MODEL

Each start is a new process that loads the model and generates one token. The file is in the system's cache.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

import relume

ROUNDS = 3
START = """
import json, resource, sys, relume
pipeline = relume.LLMPipeline(sys.argv[1], cache_dir=sys.argv[2])
pipeline.generate("Hello", max_new_tokens=1, apply_chat_template=False)
report = pipeline.get_metrics().load_report
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps(report.stages | {"whole load": report.total, "peak MiB": peak}))
"""


def start(model: str, cache: str) -> dict[str, float]:
    began = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", START, model, cache], check=True, capture_output=True).stdout
    return json.loads(output) | {"process": (time.perf_counter() - began) * 1000}


def decoding_rate(pipeline: relume.LLMPipeline) -> float:
    return pipeline.generate([[100] * 8], max_new_tokens=33, ignore_eos=True).perf_metrics.get_throughput().mean


def main(model: str) -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append((start(model, cache), start(model, cache)))
    print(f"{'ms':12}{'first':>10}{'later':>10}")
    for stage in rounds[0][0]:
        first, later = (statistics.median(each[which].get(stage, 0) for each in rounds) for which in (0, 1))
        print(f"{stage:12}{first:10.1f}{later:10.1f}")
    for label, capacity in (("on", 12), ("off", 0)):
        with relume.LLMPipeline(model, graph_cache_capacity=capacity) as pipeline:
            print(f"graphs {label}: {statistics.median(decoding_rate(pipeline) for _ in range(ROUNDS)):.1f} tokens/s")


if __name__ == "__main__":
    main(sys.argv[1])
