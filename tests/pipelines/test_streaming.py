import io
import signal

import numpy as np
import pytest

import relume
from relume import GenerationFinishReason as Reason
from relume import StreamingStatus


class Collector(relume.StreamerBase):
    def __init__(self):
        relume.StreamerBase.__init__(self)
        self.tokens, self.ends = [], 0

    def write(self, token):
        self.tokens += token
        return StreamingStatus.RUNNING

    def end(self):
        self.ends += 1


def after(count, act, pieces):
    """A streamer that does `act` at its `count`th piece."""
    return lambda piece: pieces.append(piece) or (act() if len(pieces) == count else None)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("seed", range(5))
def test_pieces_join_to_the_unstreamed_text(pipe, seed):
    fields = {"do_sample": True, "rng_seed": seed, "max_new_tokens": 60}
    whole = pipe.generate("Hello", **fields)
    fields["stop_strings"] = [whole[30:33]]
    expected = pipe.generate("Hello", **fields)
    assert whole.startswith(expected) and len(expected) <= 30
    called, wrapped = [], []
    assert pipe.generate("Hello", streamer=called.append, **fields) == expected
    pipe.generate("Hello", streamer=relume.TextStreamer(pipe.get_tokenizer(), wrapped.append), **fields)
    assert called == wrapped == list(pipe.stream("Hello", **fields))
    assert "".join(called) == expected and all(called)


def test_a_token_streamer_gets_every_token_and_one_end(pipe):
    streamer = Collector()
    assert pipe.generate([5, 6], streamer=streamer).tokens == [streamer.tokens]
    assert streamer.ends == 1


def test_a_text_streamer_never_splits_a_character_and_can_be_reused(pipe):
    tokenizer, pieces = pipe.get_tokenizer(), []
    streamer = relume.TextStreamer(tokenizer, pieces.append, {"skip_special_tokens": False})
    for _ in range(2):
        for token in tokenizer.encode_ids("🦊<|im_end|>"):
            assert streamer.write(token) == StreamingStatus.RUNNING
        streamer.end()
    assert pieces == ["🦊", "<|im_end|>"] * 2


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (True, Reason.STOP),
        (StreamingStatus.STOP, Reason.STOP),
        (StreamingStatus.CANCEL, Reason.NONE),
        (StreamingStatus.TOOL_CALL_STOP, Reason.TOOL_CALL),
    ],
)
def test_a_streamer_ends_the_answer(pipe, reply, reason):
    pieces = []
    result = pipe.generate(["Hello"], streamer=after(2, lambda: reply, pieces))
    assert (result.texts, result.finish_reasons) == (["".join(pieces)], [reason])
    assert result.perf_metrics.get_num_generated_tokens() < 12


@pytest.mark.parametrize(
    ("inputs", "fields"),
    [
        (["Hi", "Ho"], {"streamer": print}),
        ("Hi", {"streamer": print, "num_beams": 2}),
        ("Hi", {"streamer": "print"}),
        ("Hi", {"streamer": io.StringIO().write}),
    ],
)
def test_what_cannot_stream_is_refused(pipe, inputs, fields):
    with pytest.raises(relume.ConfigError, match="stream"):
        pipe.generate(inputs, **fields)


def test_ctrl_c_ends_within_a_step_and_the_pipeline_goes_on(pipe, monkeypatch):
    expected, engine, steps = pipe.generate("Hello"), pipe._core.engine, []
    step = engine._step

    def interrupted_step(*arguments):
        steps.append(None)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        step(*arguments)

    monkeypatch.setattr(engine, "_step", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        pipe.generate(["Hello", "Why?"])
    assert len(steps) == 3 and pipe.get_metrics().cache_usage == 0
    assert pipe.generate("Hello") == expected


def test_a_chat_is_its_history_and_reuses_its_prefix(pipe):
    system = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 8}
    pipe.start_chat("This is forgotten.")
    pipe.generate("So is this.")
    pipe.start_chat(system["content"])
    first, second = pipe.generate(["Hello"]), pipe.generate(["Why?"], apply_chat_template=False)
    pipe.finish_chat()
    assert second.texts == pipe.generate([system, user("Hello"), assistant(str(first)), user("Why?")]).texts
    assert second.perf_metrics.get_num_cached_tokens() >= first.perf_metrics.get_num_input_tokens() // 32 * 32 > 0


def test_a_chat_keeps_a_stopped_turn_and_forgets_a_cancelled_or_failed_one(pipe):
    pipe.start_chat()
    stopped = pipe.generate("One", streamer=after(2, lambda: True, []))
    pipe.generate("Cancelled", streamer=after(2, lambda: StreamingStatus.CANCEL, []))
    pipe.generate(
        "Cancelled at its end", streamer=lambda piece: StreamingStatus.CANCEL, logit_bias={70: 99}, max_new_tokens=1
    )
    with pytest.raises(ZeroDivisionError):
        pipe.generate("Failed", streamer=after(2, lambda: 1 / 0, []))
    with pytest.raises(relume.InputError, match="context"):
        pipe.generate("Too long " * 3000)
    stream = pipe.stream("Two", logit_bias={70: 99})
    left = next(stream)
    stream.close()
    last = pipe.generate(["Three"])
    pipe.finish_chat()
    expected = pipe.generate([user("One"), assistant(stopped), user("Two"), assistant(left), user("Three")])
    assert last.texts == expected.texts
    assert last.perf_metrics.get_num_input_tokens() == expected.perf_metrics.get_num_input_tokens()


def test_an_abandoned_stream_may_be_collected_during_a_later_step(pipe, monkeypatch):
    stream, engine = pipe.stream("Abandoned"), pipe._core.engine
    next(stream)
    step = engine._step
    monkeypatch.setattr(engine, "_step", lambda *arguments: (stream.close(), step(*arguments)))
    pipe.generate("Hello")
    assert pipe.get_metrics().cache_usage == 0


def test_what_a_chat_cannot_take_is_refused(pipe):
    pipe.start_chat()
    for mistake in (
        lambda: pipe.generate(["Hi", "Ho"]),
        lambda: pipe.generate([5]),
        lambda: pipe.generate("Hi", echo=True),
        lambda: pipe.set_chat_template("{{ messages }}"),
    ):
        with pytest.raises(relume.RelumeError, match="finish_chat"):
            mistake()


def test_a_text_streamer_takes_tokens_in_any_form(pipe):
    pieces, tokenizer = [], pipe.get_tokenizer()
    streamer = relume.TextStreamer(tokenizer, pieces.append)
    for tokens in (40, np.int64(41), [], [42], np.array([43, 44]), relume.Tensor([[45]])):
        streamer.write(tokens)
    assert "".join(pieces) == tokenizer.decode([40, 41, 42, 43, 44, 45])
