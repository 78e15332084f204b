"""Guess several tokens a step, from the prompt or with a smaller model. The answer stays exactly the same."""

import argparse

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
parser.add_argument("-d", "--draft-model", help="a smaller model of the same family; without it, prompt lookup")
arguments = parser.parse_args()

if arguments.draft_model:
    pipe = relume.LLMPipeline(arguments.model, draft_model=relume.draft_model(arguments.draft_model))
else:
    pipe = relume.LLMPipeline(arguments.model, prompt_lookup=True)

prompt = "Repeat this sentence: The lighthouse keeper climbed the stairs each evening and lit the lamp."
result = pipe.generate([prompt], max_new_tokens=60, num_assistant_tokens=5)
print(result)
if speculation := result.extended_perf_metrics:
    print(f"Accepted {speculation.get_num_accepted_tokens()} of {speculation.get_num_draft_tokens()} guessed tokens")
