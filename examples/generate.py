"""Stream one answer, then show how fast it came."""

import argparse

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
arguments = parser.parse_args()

pipe = relume.LLMPipeline(arguments.model)
# A list of prompts gives a result with metrics; a bare string gives a bare string.
result = pipe.generate([arguments.prompt], max_new_tokens=100, streamer=lambda text: print(text, end="", flush=True))

metrics = result.perf_metrics
print(f"\nFirst token after {metrics.get_ttft().mean:.0f} ms, then {metrics.get_throughput().mean:.1f} tokens/s")
