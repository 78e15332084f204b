"""After a failed step, `isolate` finds the request that is to blame, and the others get their own answers."""

import pytest

from tests.support.fake_engine import FakeModel, add, fake_engine, generate

POISON = 9


def model_that_fails(when):
    model = FakeModel()
    forward = model.forward

    def failing(ops, batch, caches):
        if when(batch):
            raise MemoryError
        return forward(ops, batch, caches)

    model.forward = failing
    return model


def serve(engine, on_step=lambda: None):
    """Returns the guilty requests, and how many steps failed."""
    guilty, failures = [], 0
    for _ in range(3000):
        if not engine.has_unfinished():
            return guilty, failures
        on_step()
        try:
            engine.step()
        except MemoryError:
            failures += 1
            if request := engine.isolate():
                guilty.append(request)
                request.cancel()
    raise AssertionError("the engine makes no progress")


def assert_undisturbed(requests):
    for prompt, request in requests:
        assert request.results() == generate(fake_engine(), prompt).results()


@pytest.mark.parametrize("place", [0, 1, 5, 20])
@pytest.mark.parametrize("budget", [4, 256])
def test_only_the_guilty_request_fails(place, budget):
    model = model_that_fails(lambda batch: batch.cache_indices.max() >= 30)
    engine = fake_engine(model, max_num_batched_tokens=budget)
    prompts = [[1, number % 12] for number in range(20)]
    others = [(prompt, add(engine, prompt)) for prompt in prompts[:place]]
    poisoned = add(engine, [POISON] * 27)
    others += [(prompt, add(engine, prompt)) for prompt in prompts[place:]]
    guilty, failures = serve(engine)
    assert guilty == [poisoned] and failures <= 3
    assert_undisturbed(others)


def test_nobody_is_blamed_for_a_failure_that_does_not_come_back():
    passes = iter([False, False, True])
    engine = fake_engine(model_that_fails(lambda batch: next(passes, False)))
    requests, late = [([start], add(engine, [start])) for start in range(3)], [[5], [6], [7], [8], [9]]
    assert serve(engine, lambda: late and requests.append((late[-1], add(engine, late.pop())))) == ([], 1)
    assert_undisturbed(requests)


def test_requests_that_fail_only_together_do_not_stall_each_other():
    engine = fake_engine(model_that_fails(lambda batch: len(set(batch.table_starts.tolist())) > 1))
    requests = [add(engine, [start], max_new_tokens=100) for start in range(2)]
    guilty, failures = serve(engine)
    assert len(guilty) == 1 and failures < 8
    assert max(request.stats.generated_tokens for request in requests) == 100
