"""Ask two questions about a picture. The second starts at once, since the picture is already encoded."""

import argparse

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a vision-language model")
parser.add_argument("picture", help="the path of a picture")
arguments = parser.parse_args()

pipe = relume.VLMPipeline(arguments.model)
for question in ("What is in this picture?", "Which colours does it have?"):
    result = pipe.generate(question, images=[arguments.picture], max_new_tokens=50)
    print(f"{question} {result}\nFirst token after {result.perf_metrics.get_ttft().mean:.0f} ms")
