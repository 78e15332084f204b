import pytest

from tests.support.logits import IN_FLOAT32, distance, load_transformers, relume_logits, transformers_logits

TEXT = (
    "The lighthouse keeper climbed the stairs each evening to light the lamp. Ships far out at sea watched for "
    "its beam, and their captains knew from its rhythm which coast they had reached. In 1912 the oil lamp was "
    "replaced by an electric one, and a year later the keeper moved to the village."
)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_logits_are_those_of_transformers(name):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name).encode(TEXT)
    expected = transformers_logits(load_transformers(name), tokens)
    logits = relume_logits(name, tokens, **IN_FLOAT32)
    assert distance(logits, expected) < 0.02
    assert logits.argmax(1).tolist() == expected.argmax(1).tolist()


@pytest.mark.hub
def test_the_fastest_precision_is_far_closer_to_float32_than_transformers_in_bf16():
    import torch
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens, model = AutoTokenizer.from_pretrained(name).encode(TEXT), load_transformers(name)
    expected = transformers_logits(model, tokens)
    theirs = model.to(torch.bfloat16)(torch.tensor([tokens])).logits[0].float().numpy()
    assert distance(relume_logits(name, tokens), expected) < distance(theirs, expected) / 3
