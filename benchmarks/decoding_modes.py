"""What sampling, a JSON schema and prompt lookup cost or gain beside greedy decoding, and what a long chat computes.

python benchmarks/decoding_modes.py MODEL
"""

import statistics
import sys
from collections.abc import Callable

import relume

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


def main(model: str) -> None:
    plain, lookup = relume.LLMPipeline(model), relume.LLMPipeline(model, prompt_lookup=True)
    story, cities = (
        "Write a long story about a fox.",
        "List thirty cities as JSON, each with its population and a fact.",
    )
    greedy = decoder(plain, story, ignore_eos=True)
    compare("top-p 0.9", decoder(plain, story, ignore_eos=True, do_sample=True, top_p=0.9), greedy)
    schema = relume.StructuredOutputConfig(json_schema=SCHEMA)
    compare("JSON schema", decoder(plain, cities, structured_output_config=schema), greedy)
    tasks = {
        "copying a passage": (f"{PASSAGE}\n\nThe same text again: The lighthouse", {"apply_chat_template": False}),
        "copying it with slips": (f"Repeat this text word for word.\n\n{PASSAGE}", {}),  # a small model rewords some
        "a sampled story": (story, {"ignore_eos": True, "do_sample": True}),  # a greedy one would repeat itself
    }
    for label, (prompt, fields) in tasks.items():
        compare(f"prompt lookup, {label}", decoder(lookup, prompt, **fields), decoder(plain, prompt, **fields))

    plain.start_chat()
    for turn in range(1, 11):
        metrics = plain.generate([f"Name a fact about the number {turn}."], max_new_tokens=24).perf_metrics
    history, cached = metrics.get_num_input_tokens(), metrics.get_num_cached_tokens()
    print(f"a chat's tenth turn: {history - cached} of {history} tokens computed")


if __name__ == "__main__":
    main(sys.argv[1])
