"""Prompt lookup drafts where that pays, and takes nothing from anyone where it does not."""

import numpy as np
import pytest

from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.engine.repeats import Repeats
from relume.types.scheduler_config import SchedulerConfig
from tests.support.fake_engine import FULL, STATE, FakeModel, add, fake_engine, finish, generate, window

PASSAGE = list(range(1, 80))
COPIED = [*PASSAGE, 0, *PASSAGE]


def reciting(text, groups=(FULL,), **traits):
    model = FakeModel(100, script=lambda tokens: np.eye(100)[text[len(tokens)]], groups=groups)
    vars(model).update({"weight_bytes": 2**30, **traits})
    return model


def weighing(model):
    """An engine with the real costs of drafts."""
    return Engine(model, SchedulerConfig(num_kv_blocks=512, block_size=32), GraphCache(0), prompt_lookup=True)


def in_runs(run, seed=0):
    """A passage, and then stretches of it that each break off after `run` tokens."""
    starts = np.random.default_rng(seed).integers(0, 60, 170 // run)
    return [*PASSAGE, *(token for start in starts for token in PASSAGE[start : start + run])]


def drafts(text, known=80, **traits):
    stats = generate(weighing(reciting(text, **traits)), text[:known], max_new_tokens=len(text) - known).stats
    return stats.accepted_tokens, stats.drafted_tokens


@pytest.mark.parametrize("groups", [(FULL,), (STATE, FULL)])
def test_a_passage_is_copied_several_tokens_a_step(groups):
    engine = weighing(reciting(COPIED, groups))
    request = add(engine, COPIED[:80], max_new_tokens=79)
    assert finish(engine) <= 22
    assert request.results()[0].generated_ids == PASSAGE
    assert request.stats.accepted_tokens == request.stats.drafted_tokens


def test_chance_matches_are_not_drafted():
    text = np.random.default_rng(0).integers(0, 12, 250).tolist()  # nearly every pair has been seen before
    assert drafts(text)[1] <= 5


@pytest.mark.parametrize("run", [2, 3, 4, 6, 8, 12])
def test_guesses_that_are_only_sometimes_right_do_not_lose(run):
    accepted, drafted = drafts(in_runs(run))
    assert drafted / 4 <= accepted + 1  # a row takes a quarter of a step


@pytest.mark.parametrize("dearer", [{"routed": True}, {"weight_bytes": 2**18}], ids=["experts", "mostly attention"])
def test_dearer_rows_need_surer_guesses(dearer):
    assert drafts(in_runs(6), **dearer)[1] < drafts(in_runs(6))[1]
    assert drafts(COPIED, **dearer)[0] > 40


def test_a_full_batch_does_not_even_look_until_it_has_drained(monkeypatch):
    engine, lengths, read = weighing(reciting(COPIED)), [], Repeats.read
    monkeypatch.setattr(Repeats, "read", lambda self, tokens: (lengths.append(len(tokens)), read(self, tokens)))
    *short, long = [add(engine, COPIED[:80], max_new_tokens=30 if number else 79) for number in reversed(range(16))]
    finish(engine)
    assert min(lengths) > 100 and long.stats.accepted_tokens > 30
    assert not any(request.stats.drafted_tokens for request in short[:8])  # the others end in a smaller batch


def guess(tokens, longest_ngram=3, read_before=()):
    repeats = Repeats(longest_ngram)
    for length in (*read_before, len(tokens)):
        repeats.read(tokens[:length])
    return repeats.guess(tokens, 4, 1e-9)


@pytest.mark.parametrize("read_before", [(), (1, 2, 2, 3), (4,)])
def test_the_latest_match_of_the_longest_ending_is_taken(read_before):
    assert guess([5, 1, 2, 6, 5, 1, 2, 7, 1, 2, 8, 5, 1, 2], 3, read_before) == [7, 1, 2, 8]
    assert guess([5, 1, 2, 6, 5, 1, 2, 7, 1, 2, 8, 4, 1, 2], 3, read_before) == [8, 4, 1, 2]
    assert guess([9, 8, 7, 1, 2, 1, 2], 2**63, read_before) == [1, 2, 1, 2]
    assert guess([9, 8, 7, 6, 8], 1, read_before) == [7, 6, 8, 7]
    assert guess([9, 8, 7, 6, 8], 3, read_before) == []


def test_a_new_token_reads_only_a_few_old_ones():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    text = np.random.default_rng(0).integers(0, 50, 30_100).tolist()
    tokens, repeats = Counting(text[:30_000]), Repeats(3)
    repeats.read(tokens)
    for token in text[30_000:]:
        tokens.append(token)
        tokens.reads = 0
        repeats.read(tokens)
        assert tokens.reads <= 32


@pytest.mark.parametrize("slots", [3, 5, 8, 40])
@pytest.mark.parametrize("groups", [(STATE, FULL), (window(6), STATE, FULL)])
def test_drafts_cost_the_prefix_cache_nothing(groups, slots):
    def hits(prompt_lookup):
        sizes = {"num_linear_attention_blocks": slots, "cache_interval_multiplier": 8, "enable_prefix_caching": True}
        engine = fake_engine(FakeModel(groups=groups), prompt_lookup=prompt_lookup, **sizes)
        prompts = [[first, 2, 3, 4] * 3 + [5] for first in (6, 7)]
        requests = [generate(engine, prompt, max_new_tokens=40) for prompt in prompts]
        chats = [prompt + each.results()[0].generated_ids for prompt, each in zip(prompts, requests, strict=True)]
        again = [generate(engine, prompt, max_new_tokens=1) for prompt in (chats[1], chats[1][:40], *prompts, chats[0])]
        return [each.stats.cached_tokens for each in again], sum(each.stats.drafted_tokens for each in requests)

    (cached, drafted), (expected, _) = hits(True), hits(False)
    assert cached == expected and any(cached)
    assert drafted or slots < 8


def test_blocks_for_wrong_drafts_go_back_before_anyone_is_preempted():
    text = [1, 2, 3, 4, 5, 6, 7, 8, 1, 2, *range(20, 40)]
    engine = fake_engine(reciting(text), prompt_lookup=True, block_size=1, num_kv_blocks=20)
    first = add(engine, text[:9], max_new_tokens=9)
    engine.step()
    engine.step()
    second = add(engine, text[:9], max_new_tokens=1)
    engine.step()
    assert first.stats.drafted_tokens == 5 and second.done and not second.stats.preemptions
