"""The synchronous calls are the reference. Events order the threads, and steps are counted, never timed."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

import numpy as np
import pytest
from PIL import Image

import relume
from relume import StreamingStatus
from tests.support.tiny_vlms import picture, tiny_vlm

LONG = {"max_new_tokens": 400, "logit_bias": {70: 99}}  # each token is a piece
PATIENCE = 60  # seconds, after which a test that hangs fails


class Gate:
    """Holds a method's calls from the `first` on, until it is opened."""

    def __init__(self, monkeypatch, owner, name, first=1):
        self.calls, self._reached, self._open = 0, threading.Event(), threading.Event()
        self.open, method = self._open.set, getattr(owner, name)

        def held(*arguments):
            self.calls += 1
            if self.calls >= first:
                self._reached.set()
                assert self._open.wait(PATIENCE)
            return method(*arguments)

        monkeypatch.setattr(owner, name, held)

    def block_until_reached(self):
        assert self._reached.wait(PATIENCE)

    async def reached(self):
        await asyncio.to_thread(self.block_until_reached)


def steps(pipe):
    return pipe._core.engine.totals.steps


def join(*names):
    for thread in threading.enumerate():
        if thread.name in names:
            thread.join(PATIENCE)
            assert not thread.is_alive()


def assert_at_rest(pipe):
    join("relume-stepper", "relume-prompts", "relume-grammars")
    assert not pipe._core.engine.has_unfinished() and pipe.get_metrics().cache_usage == 0


async def collect(stream):
    return [piece async for piece in stream]


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


def test_results_are_those_of_the_synchronous_calls(pipe):
    chat = relume.ChatHistory([{"role": "user", "content": "Hello"}])
    digits = relume.StructuredOutputConfig(regex="[0-9]{20}")
    assert asyncio.run(pipe.agenerate("Hello")) == pipe.generate("Hello")
    assert asyncio.run(pipe.agenerate([[5, 6], [7]])).tokens == pipe.generate([[5, 6], [7]]).tokens
    for inputs, fields in [
        (chat, {"do_sample": True, "rng_seed": 3}),
        (["Hi", "Ho"], {"num_beams": 2, "num_return_sequences": 2}),
        (["Hi"], {"structured_output_config": digits}),
    ]:
        got, expected = asyncio.run(pipe.agenerate(inputs, **fields)), pipe.generate(inputs, **fields)
        assert (got.texts, got.finish_reasons) == (expected.texts, expected.finish_reasons)
    assert asyncio.run(collect(pipe.astream(chat))) == list(pipe.stream(chat))
    assert_at_rest(pipe)


def test_pictures_and_the_batching_pipeline(tmp_path):
    folder, fields = tiny_vlm("idefics3").save(tmp_path), {"max_new_tokens": 6, "ignore_eos": True}
    with relume.VLMPipeline(folder, threads=1) as pipe:
        expected = pipe.generate("Hm?", [picture()], **fields).texts
        assert asyncio.run(pipe.agenerate("Hm?", [picture()], **fields)).texts == expected
        assert ["".join(asyncio.run(collect(pipe.astream("Hm?", image=picture(), **fields))))] == expected
    with relume.ContinuousBatchingPipeline(folder, threads=1) as pipe:
        assert asyncio.run(pipe.agenerate(["Hm?"], images=[[picture()]], **fields))[0].texts == expected
        [plain] = asyncio.run(pipe.agenerate(["Hm?"], **fields))
        assert plain.m_generation_ids == pipe.generate(["Hm?"], **fields)[0].m_generation_ids
        assert asyncio.run(pipe.agenerate([])) == []


def test_tasks_share_a_picture_that_pillow_has_not_read_yet(tmp_path):
    path, fields = tmp_path / "noise.png", {"max_new_tokens": 3, "ignore_eos": True}
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)).save(path)

    async def main():
        with Image.open(path) as image:
            return await asyncio.gather(*(pipe.agenerate("Hm?", image=image, **fields) for _ in range(4)))

    with relume.VLMPipeline(tiny_vlm("idefics3").save(tmp_path / "model"), threads=1) as pipe:
        expected = pipe.generate("Hm?", image=path, **fields).texts
        assert [answer.texts for answer in asyncio.run(main())] == [expected] * 4


@pytest.mark.parametrize(
    ("inputs", "fields"),
    [
        ([], {}),
        ("Too long " * 3000, {}),
        ([[5], [10**7]], {}),
        ("Hi", {"max_tokens": 3}),
        ("Hi", {"streamer": "print"}),
        (["Hi", "Ho"], {"streamer": print}),
        ("Hi", {"streamer": lambda piece: 1 / 0}),
    ],
    ids=range(7),
)
def test_errors_are_those_of_the_synchronous_call(pipe, inputs, fields):
    with pytest.raises((relume.RelumeError, ZeroDivisionError)) as expected:
        pipe.generate(inputs, **fields)
    with pytest.raises(expected.type) as got:
        asyncio.run(pipe.agenerate(inputs, **fields))
    assert str(got.value) == str(expected.value)
    assert_at_rest(pipe)


def test_a_request_that_outgrows_the_cache_raises(tiny_llama):
    pipe = relume.LLMPipeline(tiny_llama, threads=1, scheduler_config=relume.SchedulerConfig(num_kv_blocks=1))
    for work in (pipe.agenerate([5], **LONG), collect(pipe.astream([5], **LONG))):
        with pytest.raises(relume.RelumeError, match="cache"):
            asyncio.run(work)


def test_hundreds_of_tasks_share_steps_and_a_few_threads(pipe, monkeypatch):
    prompts, engine, before = [[5 + number] for number in range(200)], pipe._core.engine, threading.active_count()
    expected, first = pipe.generate(prompts, max_new_tokens=4).tokens, steps(pipe)
    gate = Gate(monkeypatch, engine, "_step")

    async def main():
        answers = asyncio.gather(*(pipe.agenerate(prompt, max_new_tokens=4) for prompt in prompts))
        await until(lambda: len(engine._jobs) == 200)
        assert threading.active_count() - before < 10
        gate.open()
        return [answer.tokens[0] for answer in await answers]

    assert asyncio.run(main()) == expected
    assert steps(pipe) - first <= 6


@pytest.mark.parametrize("streaming", [False, True])
def test_a_cancelled_task_ends_with_the_running_step_and_its_blocks_are_free(pipe, monkeypatch, streaming):
    gate = Gate(monkeypatch, pipe._core.engine, "_step", first=3)

    async def main():
        task = asyncio.create_task(collect(pipe.astream("Hi", **LONG)) if streaming else pipe.agenerate("Hi", **LONG))
        await gate.reached()
        task.cancel()
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert steps(pipe) == 3 and pipe.get_metrics().cache_usage == 0

    asyncio.run(main())
    assert_at_rest(pipe)


def test_a_queued_task_that_is_cancelled_computes_nothing_and_spares_the_others(pipe, monkeypatch):
    expected, engine = pipe.generate("Hi"), pipe._core.engine
    gate = Gate(monkeypatch, engine, "_step")

    async def main():
        kept = asyncio.create_task(pipe.agenerate("Hi"))
        await gate.reached()
        queued = asyncio.create_task(pipe.agenerate("Ho"))
        await until(lambda: len(engine._jobs) == 2)
        _, request = engine._jobs
        queued.cancel()
        await asyncio.sleep(0)
        gate.open()
        assert await kept == expected
        assert request.done and request.stats.computed_tokens == 0

    asyncio.run(main())


@pytest.mark.parametrize("stage", ["encode", "submit"])
def test_a_timeout_does_not_wait_for_the_preparation(pipe, monkeypatch, stage):
    gate = Gate(monkeypatch, pipe._core, stage)

    async def main():
        task = asyncio.create_task(pipe.agenerate(["Hi", "Ho"]))
        await gate.reached()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task, 0)

    asyncio.run(main())
    gate.open()
    assert_at_rest(pipe)
    assert (gate.calls, steps(pipe)) == (1, 0)


def test_a_cancelled_task_ends_though_its_request_arrives_after_the_stepper_has_left(pipe, monkeypatch):
    engine = pipe._core.engine
    submit, settle = Gate(monkeypatch, pipe._core, "submit"), Gate(monkeypatch, engine, "settle")

    async def main():
        task = asyncio.create_task(pipe.agenerate("Hi"))
        await submit.reached()
        task.cancel()  # the loop is busy from here on, so the task hears of it last
        join("relume-stepper")
        submit.open()
        settle.block_until_reached()
        await asyncio.sleep(0)
        settle.open()
        assert task.cancelled()

    asyncio.run(main())
    assert_at_rest(pipe)


def test_slow_grammars_hold_up_no_plain_prompt(pipe, monkeypatch):
    expected, digit = pipe.generate("Hi"), relume.StructuredOutputConfig(regex="[0-9]")
    gate = Gate(monkeypatch, pipe._core.engine._intake._grammars, "compile")

    async def main():
        slow = asyncio.gather(*(pipe.agenerate("Hi", structured_output_config=digit) for _ in range(20)))
        await gate.reached()
        assert await pipe.agenerate("Hi") == expected
        gate.open()
        assert all(answer.isdigit() for answer in await slow)

    asyncio.run(main())


def test_a_long_text_is_encoded_by_the_call_that_lets_go_of_the_gil(pipe, monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    monkeypatch.setattr("relume.text.codec._LONG_TEXT", 10)
    pipe.get_tokenizer().warm_up()
    expected, codec = pipe.generate("A rather long text"), pipe.get_tokenizer()._codec
    monkeypatch.setattr(type(codec._library), "encode", None)
    assert asyncio.run(pipe.agenerate("A rather long text")) == expected


def test_a_stream_advances_only_as_it_is_read(pipe):
    async def main():
        async with aclosing(pipe.astream("Hi", **LONG)) as stream:
            await anext(stream)
            await asyncio.sleep(0.02)
            await anext(stream)
        assert steps(pipe) == 2 and pipe.get_metrics().cache_usage == 0
        async for _ in pipe.astream("Hi", **LONG):
            break
        assert_at_rest(pipe)  # though the loop has not run since
        assert steps(pipe) == 3

    asyncio.run(main())


def test_a_loop_that_closes_ends_its_calls(pipe, monkeypatch):
    gate, loop = Gate(monkeypatch, pipe._core.engine, "_step", first=3), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # which would report the pending task
    stream = pipe.astream("Hi", **LONG)
    loop.run_until_complete(anext(stream))
    task = loop.create_task(pipe.agenerate("Ho", **LONG))
    loop.run_until_complete(gate.reached())
    loop.close()
    gate.open()
    assert_at_rest(pipe)
    assert steps(pipe) == 3 and not task.done()


def test_the_halt_at_exit_raises_nothing_in_a_stream(pipe):
    async def main():
        stream = pipe.astream("Hi", **LONG)
        await anext(stream)
        pipe._core.stepper.halt()
        reading = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        assert not reading.done()

    asyncio.run(main())
    assert_at_rest(pipe)


def test_loops_and_threads_share_a_pipeline(pipe):
    ways = [
        pipe.generate,
        lambda text: asyncio.run(pipe.agenerate(text)),
        lambda text: "".join(asyncio.run(collect(pipe.astream(text)))),
    ]
    texts = [f"Question {number}" for number in range(18)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda way, text: way(text), ways * 6, texts)) == pipe.generate(texts).texts
    assert_at_rest(pipe)


def test_streamers_run_in_the_loop_and_may_be_coroutines(pipe):
    pieces, ends = [], []

    async def two(piece):
        pieces.append(piece)
        await asyncio.sleep(0)
        return len(pieces) == 2

    class Tokens(relume.StreamerBase):
        def write(self, token):
            return StreamingStatus.TOOL_CALL_STOP

        def end(self):
            ends.append(threading.current_thread())

    assert asyncio.run(pipe.agenerate("Hi", streamer=two, **LONG)) == "".join(pieces) and steps(pipe) == 2
    result = asyncio.run(pipe.agenerate([5], streamer=Tokens(), **LONG))
    assert (result.tokens, result.finish_reasons) == ([[70]], [relume.GenerationFinishReason.TOOL_CALL])
    assert ends == [threading.current_thread()]


def test_a_streamers_methods_may_be_coroutines_but_not_in_a_blocking_call(pipe):
    seen = []

    class Tokens(relume.StreamerBase):
        async def write(self, token):
            seen.extend(token)

        async def end(self):
            seen.append("end")

    assert [*asyncio.run(pipe.agenerate([5], streamer=Tokens())).tokens[0], "end"] == seen
    with pytest.raises(relume.ConfigError, match="agenerate"):
        pipe.generate("Hi", streamer=asyncio.Queue().put, **LONG)


def test_a_chat_keeps_a_turn_that_was_left_and_forgets_a_cancelled_one(pipe):
    async def main():
        first = await pipe.agenerate("One")
        task = asyncio.create_task(pipe.agenerate("Cancelled", streamer=lambda piece: not task.cancel(), **LONG))
        await asyncio.wait([task])
        async for left in pipe.astream("Two", **LONG):  # noqa: B007
            break
        third = pipe.generate("Three")
        return ["One", first, "Two", left, "Three", third, "Four", "".join(await collect(pipe.astream("Four")))]

    pipe.start_chat()
    assert asyncio.run(main()) == [message["content"] for message in pipe._chat]


@pytest.mark.parametrize("closed", [False, True])
def test_a_chat_forgets_a_turn_that_times_out_between_two_pieces(pipe, closed):
    async def stall(timeout):
        timeout.reschedule(0)
        await asyncio.Event().wait()

    async def main():
        async with asyncio.timeout(None) as timeout:
            if closed:
                async with aclosing(pipe.astream("Hi", **LONG)) as stream:
                    await anext(stream)
                    await stall(timeout)
            async for _ in pipe.astream("Hi", **LONG):
                await stall(timeout)

    pipe.start_chat()
    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert_at_rest(pipe)
    assert len(pipe._chat) == 0


def test_a_stream_ends_with_a_cancelled_reader_though_it_is_kept(pipe):
    async def read(stream, has_piece):
        async for _ in stream:
            has_piece.set()
            await asyncio.Event().wait()

    async def main():
        stream, has_piece = pipe.astream("Hi", **LONG), asyncio.Event()
        task = asyncio.create_task(read(stream, has_piece))
        await has_piece.wait()
        task.cancel()
        await asyncio.wait([task])
        assert_at_rest(pipe)
        with pytest.raises(relume.RelumeError, match="ended with the task"):
            await anext(stream)

    pipe.start_chat()
    asyncio.run(main())
    assert len(pipe._chat) == 0


def test_a_stream_survives_a_timeout_that_its_reader_catches_and_passes_between_tasks(pipe):
    async def main():
        stream = pipe.astream("Hi")
        pieces = [await asyncio.ensure_future(anext(stream))]
        async for piece in stream:
            pieces.append(piece)
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await asyncio.Event().wait()
        return pieces

    assert asyncio.run(main()) == list(pipe.stream("Hi"))


def test_closing_gives_the_partial_answer_and_refuses_later_calls(pipe):
    async def main():
        assert (await pipe.agenerate([5], streamer=lambda piece: pipe.close(), **LONG)).tokens == [[70]]
        with pytest.raises(relume.RelumeError, match="closed"):
            await pipe.agenerate("Hi")

    asyncio.run(main())


def test_a_stream_outlives_its_pipeline_and_then_frees_the_engine(tiny_llama):
    pipe = relume.LLMPipeline(tiny_llama, threads=1)
    expected, stream = list(pipe.stream("Hi", max_new_tokens=5)), pipe.astream("Hi", max_new_tokens=5)
    engine = weakref.ref(pipe._core.engine)
    del pipe
    assert asyncio.run(collect(stream)) == expected
    asyncio.run(until(lambda: gc.collect() >= 0 and engine() is None))


def test_a_stream_that_fails_keeps_nothing_alive(tiny_llama):
    pipe = relume.LLMPipeline(tiny_llama, threads=1)
    engine = weakref.ref(pipe._core.engine)
    with pytest.raises(relume.InputError):
        asyncio.run(collect(pipe.astream([10**7])))
    assert_at_rest(pipe)
    del pipe
    gc.collect()
    assert engine() is None


def test_only_the_task_that_makes_steps_fail_gets_the_error(pipe, monkeypatch):
    expected, engine = pipe.generate([5]).tokens, pipe._core.engine
    run, step = engine._run, engine.step

    def failing(runner, plan):
        if any(work.job.stats.prompt_tokens == 2 for work in plan.works):
            raise MemoryError("no room")
        return run(runner, plan)

    async def main():
        answers = asyncio.gather(*map(pipe.agenerate, [[5], [5, 6], [5]]), return_exceptions=True)
        await until(lambda: len(engine._jobs) == 3)
        gate.open()
        return await answers

    monkeypatch.setattr(engine, "_run", failing)
    gate = Gate(monkeypatch, engine, "step")
    first, error, last = asyncio.run(main())
    assert first.tokens == last.tokens == expected and isinstance(error, MemoryError)
    monkeypatch.setattr(engine, "step", lambda: 1 / 0)  # a fault that is no request's
    with pytest.raises(ZeroDivisionError):
        asyncio.run(pipe.agenerate("Hi"))
    assert_at_rest(pipe)
    outcomes = iter([engine.step])  # that fault once more is again worth a retry
    monkeypatch.setattr(engine, "step", lambda: next(outcomes, step)())
    assert asyncio.run(pipe.agenerate([5])).tokens == expected


PROGRAM = """
import atexit, os, signal, sys, threading
import relume


@atexit.register  # so it runs after Relume's own
def ask_at_exit():
    print(asyncio.run_coroutine_threadsafe(pipe.agenerate([5]), loop).exception())
    print(asyncio.run(pipe.agenerate([5], max_new_tokens=3)).tokens == expected)


pipe = relume.LLMPipeline(sys.argv[1], threads=1)
expected = pipe.generate([5], max_new_tokens=3).tokens
assert "asyncio" not in sys.modules
import asyncio

long = {"max_new_tokens": 400, "ignore_eos": True, "logit_bias": {70: 99}}
try:
    asyncio.run(pipe.agenerate([5], streamer=lambda piece: signal.raise_signal(signal.SIGINT), **long))
except KeyboardInterrupt:
    assert pipe._core.engine.totals.steps <= 5 and pipe.get_metrics().cache_usage == 0
    print("interrupted", flush=True)

loop = asyncio.new_event_loop()
loop.set_exception_handler(lambda *_: None)  # which would report the pending task
threading.Thread(target=loop.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(pipe.agenerate([[5]] * 50, **long), loop)
assert asyncio.run(pipe.agenerate([5], max_new_tokens=3)).tokens == expected
stream = pipe.astream([5], **long)
asyncio.run_coroutine_threadsafe(anext(stream), loop).result()
if not os.fork():
    try:
        asyncio.run(anext(stream))
    except relume.RelumeError:
        print("left behind", flush=True)
    print(asyncio.run(pipe.agenerate([5], max_new_tokens=3)).tokens == expected, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_ctrl_c_a_fork_and_an_exit_in_mid_answer(tiny_llama):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, tiny_llama]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    refusal = "Python is exiting, so only the main thread can start a call"
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["interrupted", "left behind", "True", refusal, "True"]
