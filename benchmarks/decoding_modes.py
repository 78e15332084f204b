"""What sampling, a JSON schema and prompt lookup cost or gain beside greedy decoding, and what a long chat computes.

python benchmarks/decoding_modes.py MODEL [--only-lookup] [--context 30000]

The commands' default is compared with --no-prompt-lookup. The two engines take turns step by step, on the same tokens,
so that a noisy host slows both alike.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import relume
from relume.cli.options import ModelOptions
from relume.engine.submission import Submission
from relume.runtime.core import Core
from relume.runtime.properties import read_properties

ROUNDS, NEW_TOKENS = 5, 112  # about the passage's length
PASSAGE = (
    "The lighthouse stood on a rock two miles from the shore. Its keeper rowed out each Monday with oil, bread and "
    "letters, and stayed until the weather let him return. In winter the waves broke over the gallery, and the lamp "
    "had to be wiped every hour. He kept a book of the ships that passed, with their names, their flags and the time "
    "at which he first saw them. When the light was made automatic, the book was given to the town's museum, where "
    "visitors still look up the voyages of their grandparents, and where the old lens turns slowly in the hall."
)
SCHEMA = {
    "type": "array",
    "minItems": 30,
    "items": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "population": {"type": "integer"}, "fact": {"type": "string"}},
        "required": ["city", "population", "fact"],
    },
}


def decoder(pipeline: relume.LLMPipeline, prompt: str, **fields: object) -> Callable[[], float]:
    """Tokens a second after the first token."""

    def rate() -> float:
        metrics = pipeline.generate([prompt], max_new_tokens=NEW_TOKENS, **fields).perf_metrics
        times, counts = metrics.raw_metrics.m_new_token_times, metrics.raw_metrics.m_batch_sizes
        return sum(counts[1:]) / (times[-1] - times[0]) * 1000

    return rate


def compare(label: str, ours: Callable[[], float], plain: Callable[[], float]) -> None:
    pairs = [(ours(), plain()) for _ in range(ROUNDS)]
    rate, base = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    print(f"{label}: {rate:.1f} tokens/s against {base:.1f}, {rate / base:.2f}x")


class Entrant:
    """One engine's answers to some prompts, and the time that it took after their first tokens."""

    def __init__(self, core: Core, prompts: list[list[int]], fields: dict[str, object], seed: int) -> None:
        self.engine, self.seconds = core.engine, 0.0
        fields = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "do_sample": False, **fields}
        self.requests = [
            core.engine.submit(Submission(prompt, core.config_for(None, {**fields, "rng_seed": seed + n}), text=True))
            for n, prompt in enumerate(prompts)
        ]
        while not all(request.stats.generated_tokens or request.done for request in self.requests):
            self.engine.step()

    def total(self, count: str) -> int:
        return sum(getattr(request.stats, count) for request in self.requests)

    def step(self, clock: Callable[[], float]) -> None:
        began = clock()
        self.engine.step()
        self.seconds += clock() - began


def race(ours: Entrant, plain: Entrant, clock: Callable[[], float]) -> float:
    """How many times faster `ours` is. Whichever is behind takes the next step."""
    while running := [entrant for entrant in (ours, plain) if entrant.engine.has_unfinished()]:
        random.shuffle(running)
        min(running, key=lambda entrant: entrant.total("generated_tokens")).step(clock)
    if [each.results() for each in ours.requests] != [each.results() for each in plain.requests]:
        raise SystemExit("prompt lookup changed an answer")
    return plain.seconds / ours.seconds


def lookup_cases(core: Core, context: int) -> dict[str, tuple[list[list[int]], dict[str, object]]]:
    def tokens(text: str, templated: bool = True) -> list[int]:
        return list(core.encode(text, templated).tokens)

    story, copy = tokens("Write a long story about a fox."), tokens(f"{PASSAGE}\n\nThe same text again: The", False)
    rewording = tokens(f"Repeat this text word for word.\n\n{PASSAGE}")  # a small model rewords some
    code = tokens("Write a Python class for a linked list, with insert, remove and find.")
    length = min(context, core.context_length - NEW_TOKENS)
    noise = random.Random(0).choices(range(100, 20_000), k=length)
    unique, prose = {"do_sample": True, "presence_penalty": 2.0}, {"do_sample": True, "temperature": 0.8}
    return {
        "copying a passage": ([copy], {}),
        "copying it with slips": ([rewording], {}),
        "writing code": ([code], {}),
        "a greedy story": ([story], {}),
        "a story at temperature 0.8": ([story], prose),
        "nothing repeats": ([story], unique),
        "4 stories at temperature 0.8": ([story] * 4, prose),
        "4 copying": ([copy] * 4, {}),
        "16 in which nothing repeats": ([story] * 16, unique),
        f"nothing repeats after {length:,} tokens": ([noise], unique),
    }


def compare_lookup(args: argparse.Namespace) -> None:
    options = [ModelOptions(threads=args.threads, no_prompt_lookup=off) for off in (False, True)]
    cores = [Core.load(args.model, read_properties((), (), each.properties(speculate=True))) for each in options]
    clock = time.thread_time if args.threads == 1 else time.perf_counter  # the former leaves out other programs
    for label, (prompts, fields) in lookup_cases(cores[0], args.context).items():
        speeds, drafted, accepted = [], 0, 0
        for seed in range(0, 100 * args.rounds, 100):
            ours, plain = (Entrant(core, prompts, fields, seed) for core in cores)
            speeds.append(race(ours, plain, clock))
            drafted, accepted = drafted + ours.total("drafted_tokens"), accepted + ours.total("accepted_tokens")
        spread, drafts = f"{min(speeds):.3f} to {max(speeds):.3f}", f"{accepted} of {drafted} drafts right"
        print(f"prompt lookup, {label}: {statistics.median(speeds):.3f}x ({spread}; {drafts})", flush=True)


def compare_modes(model: str, threads: int | None) -> None:
    plain = relume.LLMPipeline(model, threads=threads)
    story, cities = (
        "Write a long story about a fox.",
        "List thirty cities as JSON, each with its population and a fact.",
    )
    greedy = decoder(plain, story, ignore_eos=True)
    compare("top-p 0.9", decoder(plain, story, ignore_eos=True, do_sample=True, top_p=0.9), greedy)
    schema = relume.StructuredOutputConfig(json_schema=SCHEMA)
    compare("JSON schema", decoder(plain, cities, structured_output_config=schema), greedy)

    plain.start_chat()
    for turn in range(1, 11):
        metrics = plain.generate([f"Name a fact about the number {turn}."], max_new_tokens=24).perf_metrics
    history, cached = metrics.get_num_input_tokens(), metrics.get_num_cached_tokens()
    print(f"a chat's tenth turn: {history - cached} of {history} tokens computed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of each case of prompt lookup")
    parser.add_argument("--context", type=int, default=4000, help="tokens in the long prompt, if the model takes them")
    parser.add_argument("--only-lookup", action="store_true")
    arguments = parser.parse_args()
    compare_lookup(arguments)
    if not arguments.only_lookup:
        compare_modes(arguments.model, arguments.threads)
