"""Stream a thinking model's thought to standard error, and its answer to standard output."""

import argparse
import sys

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
parser.add_argument("-n", "--max-new-tokens", type=int, default=1000)
parser.add_argument("--opened", action="store_true", help="the chat template has written <think> already")
arguments = parser.parse_args()


class Printer(relume.TextParserStreamer):
    def write(self, message):
        print(message.get("reasoning_content", ""), end="", file=sys.stderr, flush=True)
        print(message["content"], end="", flush=True)


pipe = relume.LLMPipeline(arguments.model)
thoughts = relume.ReasoningIncrementalParser(expect_open_tag=not arguments.opened, keep_original_content=False)
result = pipe.generate(
    [{"role": "user", "content": "Is 91 a prime number?"}],
    streamer=Printer(pipe.get_tokenizer(), [thoughts]),
    max_new_tokens=arguments.max_new_tokens,
)
print(f"\nThe thought had {len(result.parsed[0].get('reasoning_content', ''))} characters.")
