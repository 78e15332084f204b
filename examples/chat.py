"""Chat, one line of standard input a turn. Each turn computes only its new tokens."""

import argparse
import sys

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
arguments = parser.parse_args()

with relume.LLMPipeline(arguments.model) as pipe:
    pipe.start_chat("Answer briefly.")
    for question in sys.stdin:
        print("Answer: ", end="")
        for piece in pipe.stream(question.strip(), max_new_tokens=100):
            print(piece, end="", flush=True)
        print()
