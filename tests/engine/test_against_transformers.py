import pytest

from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from relume.types.scheduler_config import SchedulerConfig
from relume.types.statuses import StopCriteria
from tests.support.fake_engine import generate
from tests.support.logits import IN_FLOAT32

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.02  # on a log-probability: keys and values are stored as F16


class Pair:
    """One model in both libraries."""

    def __init__(self, name):
        import torch
        from transformers import AutoModelForCausalLM

        model = load_model(name, LoadOptions(threads=1, **IN_FLOAT32))
        self.torch, self.tokenizer = torch, model.tokenizer
        self.engine = Engine(model, SchedulerConfig(enable_prefix_caching=True), GraphCache())
        self.reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def compare(self, prompt, stop_ids, criteria=StopCriteria.HEURISTIC, **fields):
        ours = generate(self.engine, prompt, text=True, stop_token_ids=stop_ids, stop_criteria=criteria, **fields)
        if beams := "num_beams" in fields:
            fields["early_stopping"] = [True, False, "never"][criteria]
        inputs = self.torch.tensor([prompt])
        theirs = self.reference.generate(
            inputs,
            attention_mask=self.torch.ones_like(inputs),
            eos_token_id=stop_ids,
            do_sample=False,
            return_dict_in_generate=True,
            output_scores=True,
            **fields,
        )
        for output, tokens in zip(ours.results(), theirs.sequences[:, len(prompt) :].tolist(), strict=True):
            end = next((place + 1 for place, token in enumerate(tokens) if token in stop_ids), len(tokens))
            assert (output.generated_ids, output.text) == (tokens[:end], self.tokenizer.decode(tokens[:end]))
        if beams:
            scores = [output.score for output in ours.results()]
            assert scores == pytest.approx(theirs.sequences_scores.tolist(), abs=TOLERANCE)

    def compare_prompt_log_probs(self, prompt):
        (ours,) = generate(self.engine, prompt, echo=True, max_new_tokens=0).results()
        with self.torch.no_grad():
            log_probs = self.reference(self.torch.tensor([prompt])).logits[0].log_softmax(-1)
        theirs = log_probs[range(len(prompt) - 1), prompt[1:]].tolist()
        assert ours.generated_log_probs[1:] == pytest.approx(theirs, abs=TOLERANCE)


@pytest.fixture(scope="module")
def tiny(tiny_llama):
    return Pair(tiny_llama)


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.5},
        {"min_new_tokens": 9},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2, "min_new_tokens": 6},
        {"num_beams": 2, "num_return_sequences": 2, "criteria": StopCriteria.EARLY},
        {"num_beams": 3, "num_return_sequences": 3, "criteria": StopCriteria.NEVER, "length_penalty": 2.0},
        {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0},
    ],
    ids=str,
)
def test_a_tiny_model(tiny, fields):
    prompt = tiny.tokenizer.encode_ids("Why is the sky blue?")
    likely = generate(tiny.engine, prompt).results()[0].generated_ids[3]
    tiny.compare(prompt, [likely], max_new_tokens=16, **fields)


@pytest.mark.hub
def test_smollm2():
    smol = Pair(SMOL)
    prompt, stop_ids = smol.tokenizer.encode_chat([{"role": "user", "content": "What is the capital of France?"}]), [2]
    smol.compare(prompt, stop_ids, max_new_tokens=12)
    smol.compare(prompt, stop_ids, max_new_tokens=12, num_beams=3, num_return_sequences=3)
    smol.compare_prompt_log_probs(prompt)

    # transformers has no beam groups; these scores are those of openvino-genai 2026.4.1 on the F16 GGUF.
    groups = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 2.0, "num_return_sequences": 3}
    outputs = generate(smol.engine, prompt, max_new_tokens=14, stop_token_ids=stop_ids, **groups).results()
    assert [output.score for output in outputs] == pytest.approx([-0.1863, -0.2973, -0.8280], abs=TOLERANCE)
