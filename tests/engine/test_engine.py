import gc
import itertools
import multiprocessing
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

from relume.types.errors import ConfigError, InputError, RelumeError
from relume.types.statuses import GenerationFinishReason as Reason
from relume.types.statuses import GenerationStatus as Status
from tests.support.fake_engine import VOCAB, FakeModel, add, fake_engine, finish, generate

PROMPT = [1, 2, 4, 5, 6, 7]
MIXED = [{"logprobs": 1}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}]


@pytest.mark.parametrize(
    ("prompt", "fields", "error", "message"),
    [
        ([], {}, InputError, "no tokens"),
        ([1] * 257, {}, InputError, "257 tokens.* 256"),
        ([1, VOCAB], {}, InputError, "id 12 .* 12 tokens"),
        ([-1, 1], {}, InputError, "id -1"),
        ([1.5], {}, InputError, "whole numbers"),
        (PROMPT, {"max_length": 6}, InputError, r"6 tokens.*max_length \(6\)"),
        (PROMPT, {"stop_token_ids": {VOCAB}}, ConfigError, "stop_token_ids .* 12"),
        (PROMPT, {"logit_bias": {99: 1.0}}, ConfigError, "logit_bias .* 99"),
        (PROMPT, {"logprobs": 101}, ConfigError, "at most 100"),
    ],
)
def test_bad_requests_are_refused_on_entry(prompt, fields, error, message):
    engine = fake_engine()
    with pytest.raises(error, match=message):
        add(engine, prompt, **fields)
    assert not engine.has_unfinished()


@pytest.mark.parametrize("fields", MIXED)
@pytest.mark.parametrize(("context", "tokens"), [(9, 3), (6, 0)])
def test_generation_ends_at_the_context(fields, context, tokens):
    output = generate(fake_engine(FakeModel(context=context)), PROMPT, **fields).results()[0]
    assert (len(output.generated_ids), output.finish_reason) == (tokens, Reason.LENGTH)


def test_max_length_counts_the_prompt():
    request = generate(fake_engine(), PROMPT, max_new_tokens=2**64 - 1, max_length=10)
    assert len(request.results()[0].generated_ids) == 4


@pytest.mark.parametrize("fields", MIXED)
def test_echo_scores_the_prompt_as_generation_does(fields):
    first = generate(fake_engine(), PROMPT, logprobs=2).results()[0]
    prompt, fields = PROMPT + first.generated_ids, {**fields, "logprobs": 2, "max_new_tokens": 0}
    echoed = generate(fake_engine(max_num_batched_tokens=3), prompt, echo=True, **fields).results()[0]
    assert (echoed.generated_ids, echoed.score, echoed.finish_reason) == (prompt, 0, Reason.LENGTH)
    assert echoed.generated_log_probs[0] == 1.0
    assert echoed.generated_log_probs[6:] == first.generated_log_probs
    assert echoed.top_log_probs[6:] == first.top_log_probs


def test_samples_are_read_as_they_grow():
    engine = fake_engine()
    request = add(engine, PROMPT, do_sample=True, temperature=2.0, num_return_sequences=3)
    streams = [[], [], []]
    while not request.done:
        engine.step()
        for index, output in request.read().items():
            assert len(output.generated_ids) == 1
            streams[index] += output.generated_ids
    assert not request.can_read()
    assert sorted(streams) == sorted(output.generated_ids for output in request.results())
    assert len(set(map(tuple, streams))) == 3
    scores = [output.score for output in request.results()]
    assert scores == sorted(scores, reverse=True)
    assert streams[0] == generate(engine, PROMPT, do_sample=True, temperature=2.0).results()[0].generated_ids


@pytest.mark.parametrize("fields", MIXED)
@pytest.mark.parametrize(
    ("end", "status", "reason"), [("stop", Status.STOP, Reason.STOP), ("cancel", Status.CANCEL, Reason.NONE)]
)
def test_stop_and_cancel_keep_the_partial_output(fields, end, status, reason):
    engine = fake_engine()
    request = add(engine, PROMPT, **fields)
    engine.step()
    engine.step()
    getattr(request, end)()
    assert request.status == status and not request.done
    engine.settle()
    assert request.done and finish(engine) == 0
    assert {(len(output.generated_ids), output.finish_reason) for output in request.results()} == {(2, reason)}


def test_close_cancels_and_frees_the_model():
    model = FakeModel()
    engine, alive = fake_engine(model, max_num_batched_tokens=6), weakref.ref(model)
    started, waiting = add(engine, PROMPT), add(engine, PROMPT)
    engine.step()
    engine.close()
    assert started.status == waiting.status == Status.DROPPED_BY_PIPELINE
    assert [len(request.results()[0].generated_ids) for request in (started, waiting)] == [1, 0]
    for use in (engine.step, lambda: add(engine, PROMPT)):
        with pytest.raises(RelumeError, match="closed"):
            use()
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("fields", MIXED)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_fail_one_request(fields, bad):
    def script(tokens):
        return np.where(np.arange(VOCAB) == 3, bad if tokens[0] == 9 and len(tokens) > 2 else 1, 0)

    engine = fake_engine(FakeModel(script=script), prompt_lookup=True)
    broken, healthy = add(engine, [9], **fields), add(engine, [1], **fields)
    finish(engine)
    assert broken.status == Status.IGNORED and "not finite" in broken.reason
    assert len(broken.results()[0].generated_ids) == 2
    assert healthy.results() == generate(engine, [1], **fields).results()


def test_a_request_with_every_token_banned_fails():
    request = generate(fake_engine(), PROMPT, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    assert request.status == Status.IGNORED and "no token is allowed" in request.reason


def busy_engine(model=None):
    engine = fake_engine(model, num_kv_blocks=7, enable_prefix_caching=True)
    return engine, [add(engine, PROMPT, max_new_tokens=4, **fields) for fields in MIXED]


def undisturbed():
    engine, requests = busy_engine()
    finish(engine)
    return [request.results() for request in requests]


def at_line(number, action, function):
    """Call `function`, and `action` before the line of that number. False if there are fewer lines."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            action()
        return trace if "relume" in frame.f_code.co_filename else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines) > number


def test_ctrl_c_anywhere_in_a_step_changes_no_answer():
    expected = undisturbed()
    for line in itertools.count(0, 23):
        engine, requests = busy_engine()
        try:
            reached = at_line(line, lambda: signal.raise_signal(signal.SIGINT), lambda: finish(engine))  # noqa: B023
        except KeyboardInterrupt:
            finish(engine)
            assert [request.results() for request in requests] == expected
        else:
            assert not reached and line > 1000
            break
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("steps", range(4))
def test_an_error_of_the_back_end_loses_no_request(error, steps):
    def fail_once():
        model.before_pass = lambda: None
        raise error

    model = FakeModel()
    engine, requests = busy_engine(model)
    for _ in range(steps):
        engine.step()
    model.before_pass = fail_once
    with pytest.raises(error):
        engine.step()
    finish(engine)
    assert [request.results() for request in requests] == undisturbed()


def test_other_threads_add_and_cancel_during_a_step_and_wait_for_output():
    model, inside, proceed = FakeModel(), threading.Event(), threading.Event()
    model.before_pass = lambda: (inside.set(), proceed.wait(30))
    engine = fake_engine(model)
    first = add(engine, PROMPT)
    stepper = threading.Thread(target=finish, args=(engine,))
    stepper.start()
    assert inside.wait(30)
    second = add(engine, PROMPT)
    first.cancel()
    assert not second.wait(timeout=0) and not model.batches
    proceed.set()
    assert second.wait(30) and second.wait_until_done(30)
    stepper.join()
    assert (first.status, second.status) == (Status.CANCEL, Status.FINISHED)


@pytest.mark.parametrize("split_fuse", [True, False])
def test_a_step_runs_the_same_lines_however_many_wait(split_fuse):
    def lines_in_a_step(waiting):
        engine = fake_engine(num_kv_blocks=8, dynamic_split_fuse=split_fuse)
        for _ in range(waiting):
            add(engine, PROMPT)
        engine.step()
        lines = []
        sys.settrace(trace := lambda frame, event, argument: lines.append(event) or trace)
        engine.step()
        sys.settrace(None)
        return len(lines)

    gc.disable()  # finalisers would add lines
    try:
        assert lines_in_a_step(50) == lines_in_a_step(1000)
    finally:
        gc.enable()


def test_stats_and_metrics():
    engine = fake_engine(num_kv_blocks=10)
    request = generate(engine, PROMPT, max_new_tokens=4)
    stats, metrics = request.stats, engine.metrics()
    assert (stats.prompt_tokens, stats.computed_tokens, stats.generated_tokens) == (6, 9, 4)
    assert [step.tokens for step in stats.steps] == [1] * 4
    assert (metrics.max_cache_usage, metrics.avg_cache_usage, metrics.cache_size_in_bytes) == (30, 22.5, 10 * 2**20)
    assert (metrics.requests, metrics.scheduled_requests, engine.totals.generated_tokens) == (1, 1, 4)
    engine.reset_cache_usage()
    assert engine.metrics().max_cache_usage == 0


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("in_step", [False, True])
def test_a_forked_child_can_use_the_engine(in_step):
    model, entered, leave = FakeModel(), threading.Event(), threading.Event()
    engine, expected = fake_engine(model), generate(fake_engine(), PROMPT, logprobs=1).results()
    earlier = add(engine, PROMPT, logprobs=1)

    def in_child():
        model.before_pass = lambda: None
        assert generate(engine, PROMPT, logprobs=1).results() == expected
        assert earlier.done and earlier.status == (Status.CANCEL if in_step else Status.FINISHED)

    def read_slowly():
        with earlier._changed:
            model.before_pass()

    model.before_pass = lambda: (entered.set(), leave.wait())
    other = threading.Thread(target=engine.step if in_step else read_slowly)
    child = multiprocessing.get_context("fork").Process(target=in_child)
    other.start()
    entered.wait()
    child.start()
    leave.set()
    other.join()
    child.join(30)
    child.kill()
    finish(engine)
    assert (child.exitcode, earlier.results()) == (0, expected)
