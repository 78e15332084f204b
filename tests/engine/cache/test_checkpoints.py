"""Models that cannot be resumed at any token still find their prefix where chats really part."""

import numpy as np
import pytest

from tests.support.fake_engine import FULL, MESSAGE_END, STATE, FakeModel, add, fake_engine, finish, generate, window

KINDS = {"state": (STATE,), "window": (window(24),), "both": (window(100), STATE, FULL)}
ASKING = [0, 0, 1]  # what a template puts after the last message


def words(count, seed):
    return np.random.default_rng(seed).integers(2, MESSAGE_END, count).tolist()


def message(count, seed):
    return [0, *words(count, seed), MESSAGE_END]


SYSTEM = message(700, 0)


class Chat:
    """Each prompt says how many tokens it computed again, before the first that no earlier sequence had."""

    def __init__(self, groups, **scheduling):
        settings = {"block_size": 32, "num_kv_blocks": 2000, "enable_prefix_caching": True} | scheduling
        self.engine = fake_engine(FakeModel(context=10_000, groups=groups), **settings)
        self.seen, self.answer = [], []

    def redone(self, prompt, new_tokens=1, **fields):
        request = generate(self.engine, prompt, max_new_tokens=new_tokens, logit_bias={MESSAGE_END: -99}, **fields)
        shared = max((_shared(prompt, earlier) for earlier in self.seen), default=0)
        self.answer = request.results()[0].generated_ids
        self.seen.append(prompt + self.answer)
        return shared - request.stats.cached_tokens


def _shared(first, second):
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


@pytest.mark.parametrize("block_size", [32, 23, 128])
@pytest.mark.parametrize("kind", ["state", "window"])
def test_a_long_chat_computes_at_most_64_shared_tokens_again(kind, block_size):
    chat = Chat(KINDS[kind], block_size=block_size)
    history = SYSTEM + [token for seed in range(1, 151) for token in message(40, seed)]
    last = message(1000, 151)
    chat.redone(history + last + ASKING, 300)
    thought, said = chat.answer[:200], chat.answer[200:]
    follow_up = [MESSAGE_END, *message(30, 152), *ASKING]
    assert chat.redone(history + last + ASKING + thought + said + follow_up) == 1  # which was never an input
    assert chat.redone(history + last + ASKING[:2] + said + follow_up) <= 64  # the template drops the thought
    assert chat.redone(history + last + ASKING + thought[:150] + [0] + follow_up) <= 64  # it is tokenised otherwise
    for kept in (1, 63, 500, 999):
        assert chat.redone(history + last[:kept] + [1, MESSAGE_END] + ASKING) <= 64
    assert chat.redone(SYSTEM + message(20, 153) + ASKING) <= 64


def test_the_system_prompt_outlasts_any_number_of_turns():
    chat, history = Chat(KINDS["both"], num_linear_attention_blocks=14), message(300, 0)
    for turn in range(1, 16):
        history = history + message(70, turn) + ASKING
        assert chat.redone(history, 20) <= 1
        history += [*chat.answer, MESSAGE_END]
    assert chat.redone(message(300, 0) + message(20, 99) + ASKING) <= 64


def test_long_chats_take_turns_without_pushing_each_other_out():
    chat = Chat(KINDS["state"], num_linear_attention_blocks=100)
    histories = [[token for seed in range(40) for token in message(60, 100 * each + seed)] for each in range(5)]
    for turn in range(3):
        for each, history in enumerate(histories):
            assert chat.redone(history + ASKING) <= 64
            history += [*ASKING[:2], 5, MESSAGE_END, *message(50, 1000 + 10 * each + turn)]


def test_a_boundary_that_no_token_shows_can_be_given():
    def redone(boundaries):
        chat, rest = Chat(KINDS["both"]), message(100, 2) + message(100, 3) + message(100, 4)
        chat.redone(words(500, 0) + words(300, 1) + rest, boundaries=boundaries)
        return chat.redone(words(500, 0) + message(9, 5))

    assert redone([500]) < 32 and redone([]) >= 500


def test_where_two_prompts_parted_a_third_finds_its_prefix():
    chat, stem = Chat(KINDS["both"]), words(900, 0)
    ending = message(100, 1) + message(100, 2) + message(100, 3)
    redone = [chat.redone([*stem, seed, 1, *words(200, seed), *ending]) for seed in range(2, 5)]
    assert redone[1] > 64 and redone[2] < 32


def test_an_edit_far_back_starts_from_a_wide_interval():
    chat, text = Chat(KINDS["state"]), words(5000, 0)
    chat.redone(text + message(9, 1) + message(9, 2))
    assert chat.redone([*text[:3500], 1]) == 3500 - 3072


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_arrive_together_compute_their_system_prompt_once(kind):
    engine = Chat(KINDS[kind]).engine
    requests = [add(engine, [*SYSTEM, seed, *words(5, seed)]) for seed in range(2, 6)]
    finish(engine)
    assert [request.stats.cached_tokens for request in requests] == [0, 672, 672, 672]
