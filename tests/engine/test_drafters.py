from types import SimpleNamespace

import numpy as np
import pytest

from relume.types.errors import ConfigError
from tests.support.fake_engine import FakeModel, add, fake_engine, finish, generate

LOOKUP = {"num_assistant_tokens": 5, "max_ngram_size": 3}


def reciting(text, vocab=100):
    return FakeModel(vocab, script=lambda tokens: np.eye(vocab)[text[len(tokens)]])


@pytest.mark.parametrize("caching", [True, False])
def test_a_models_own_drafts_are_all_accepted(caching):
    """Any block that the draft model's pool lacks would make it guess otherwise."""
    engine = fake_engine(FakeModel(noise=5), FakeModel(noise=5), enable_prefix_caching=caching, num_kv_blocks=14)
    prompt = [1, 2, 4]
    for _ in range(2):
        requests = [add(engine, prompt + [5] * extra, max_new_tokens=21, num_assistant_tokens=3) for extra in (0, 1)]
        finish(engine)
        assert all(request.stats.accepted_tokens == request.stats.drafted_tokens >= 12 for request in requests)
        prompt += requests[0].results()[0].generated_ids


def test_drafting_stops_after_a_token_below_the_confidence_threshold():
    def tokens_a_step(threshold):
        engine = fake_engine(reciting([1] * 99, vocab=2), reciting([1] * 99, vocab=2))  # 73% sure of each token
        return generate(engine, [1], max_new_tokens=40, assistant_confidence_threshold=threshold).stats.steps[0].tokens

    assert (tokens_a_step(0.8), tokens_a_step(0.7)) == (2, 17)


@pytest.mark.parametrize("vocab", [8, 20])
def test_the_draft_models_vocabulary_may_be_padded_otherwise(vocab):
    fields = {"do_sample": True, "temperature": 2.0, "max_new_tokens": 40}
    drafted = generate(fake_engine(draft=FakeModel(vocab)), [11, 10], **fields)
    assert drafted.results() == generate(fake_engine(), [11, 10], **fields).results()


def test_what_a_drafter_cannot_do_is_refused():
    with pytest.raises(ConfigError, match="choose one"):
        fake_engine(draft=FakeModel(), prompt_lookup=True)
    with pytest.raises(ConfigError, match="another tokenizer"):
        fake_engine(draft=FakeModel(tokenizer=SimpleNamespace(encode_ids=lambda text, special: [2])))
    with pytest.raises(ConfigError, match="max_ngram_size"):
        add(fake_engine(draft=FakeModel()), [1], **LOOKUP)
    with pytest.raises(ConfigError, match="needs a draft model"):
        add(fake_engine(prompt_lookup=True), [1], assistant_confidence_threshold=0.5)
