"""Run greedy, beam search and sampling requests together in one batch."""

import argparse
from itertools import cycle, islice

import relume

PROMPTS = [
    "What is a lighthouse for?",
    "How are you?",
    "Name three rivers.",
    "Tell me something about Canada.",
    "Why is the sky blue?",
]
PRESETS = [relume.GenerationConfig.greedy, relume.GenerationConfig.beam_search, relume.GenerationConfig.multinomial]
TROUBLE = {
    relume.GenerationStatus.IGNORED: "Request was ignored",
    relume.GenerationStatus.DROPPED_BY_PIPELINE: "Request was aborted",
    relume.GenerationStatus.STOP: "Request was stopped",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
parser.add_argument("-n", "--num_prompts", type=int, default=3, help="how many prompts to run")
parser.add_argument("--dynamic_split_fuse", action="store_true", help="mix prompts and decoding in a step")
arguments = parser.parse_args()

scheduler = relume.SchedulerConfig()
scheduler.max_num_batched_tokens = 32
scheduler.num_kv_blocks = 364
scheduler.block_size = 32
scheduler.dynamic_split_fuse = arguments.dynamic_split_fuse
scheduler.max_num_seqs = 2

prompts = list(islice(cycle(PROMPTS), arguments.num_prompts))
configs = [preset() for preset in islice(cycle(PRESETS), arguments.num_prompts)]
with relume.ContinuousBatchingPipeline(arguments.model, scheduler) as pipe:
    results = pipe.generate(prompts, configs)

for prompt, result in zip(prompts, results, strict=True):
    print(f"Question: {prompt}")
    if result.m_status in TROUBLE:
        print(f"{TROUBLE[result.m_status]}: {result.reason}. Its partial output:")
    for index, (text, score) in enumerate(zip(result.m_generation_ids, result.m_scores, strict=True)):
        print(f"Answer {index} ({score:.4f}): {text}")
    print()
