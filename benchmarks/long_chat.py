"""What a chat of 8,000 tokens computes again, and what its checkpoints cost: python benchmarks/long_chat.py MODEL

Meant for a model with recurrent or windowed layers. Linux only, since it reads its memory from /proc.
"""

import random
import sys
from os.path import commonprefix
from pathlib import Path
from time import perf_counter

import relume

WORDS = ["the", "river", "runs", "past", "an", "old", "mill", "and", "under", "two", "stone", "bridges"]


def message(role: str, words: int, seed: int) -> dict[str, str]:
    return {"role": role, "content": " ".join(random.Random(seed).choices(WORDS, k=words))}


def private_mib() -> float:
    """Without the weights, which are mapped."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def ask(pipeline: relume.LLMPipeline, chat: list[dict[str, str]]) -> tuple[relume.DecodedResults, float]:
    started = perf_counter()
    result = pipeline.generate(relume.ChatHistory(chat), max_new_tokens=1)
    return result, perf_counter() - started


def main(model: str) -> None:
    system, question = message("system", 1500, 0), message("user", 500, 1)
    history = [system, *(message(("user", "assistant")[turn % 2], 145, turn + 2) for turn in range(40))]
    edited = question | {"content": question["content"][:1200] + " or not?"}
    chats = {
        "The first time": [*history, question],
        "The next turn": [*history, question, message("assistant", 20, 50), message("user", 10, 51)],
        "The last message edited in the middle": [*history, edited],
        "A new chat with the same system prompt": [system, message("user", 10, 52)],
    }
    print("| Request | Tokens | Computed again | Seconds | MiB more, once idle |\n|---|--:|--:|--:|--:|")
    for caching in (False, True):
        scheduler = relume.SchedulerConfig(max_num_batched_tokens=512, enable_prefix_caching=caching)
        pipeline, earlier = relume.LLMPipeline(model, scheduler_config=scheduler), [[]]
        ask(pipeline, [message("user", 1, 99)])  # builds the tokenizer and records the graph
        before, tokenizer = private_mib(), pipeline.get_tokenizer()
        for name, chat in chats.items() if caching else [("Without prefix caching", chats["The first time"])]:
            tokens = tokenizer.encode_ids(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
            shared = max(len(commonprefix([tokens, each])) for each in earlier)  # noqa: RUF071 - these are no paths
            earlier.append(tokens)
            result, seconds = ask(pipeline, chat)
            again = max(0, shared - result.perf_metrics.num_cached_tokens)
            print(f"| {name} | {len(tokens):,} | {again} | {seconds:.2f} | {private_mib() - before:,.0f} |", flush=True)
        pipeline.close()


if __name__ == "__main__":
    main(sys.argv[1])
