"""The official client against a real server process."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM

import relume
from tests.support.server import HELLO, until
from tests.support.tiny_tokenizer import EOS_ID

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # of the client, on its own types

NO_EOS = {"logit_bias": {str(EOS_ID): -100}}


@pytest.fixture(scope="module")
def pipeline(tiny_llama):
    with relume.LLMPipeline(tiny_llama, threads=1) as opened:
        yield opened


def test_a_greedy_chat_is_the_librarys_answer(server, pipeline):
    answer = server.chat(temperature=0, max_completion_tokens=20)
    assert answer.choices[0].message.content == pipeline.generate(HELLO, max_new_tokens=20).texts[0]
    assert (answer.model, answer.choices[0].finish_reason) == ("tiny-llama", "length")
    prompt = len(pipeline.get_tokenizer().encode_chat(HELLO))
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 20, prompt + 20)


def test_24_requests_at_once_each_equal_their_answer_alone(server):
    def ask(number):
        messages = [{"role": "user", "content": f"Why is {number} blue? " * (1 + number % 7)}]
        return server.chat(messages, temperature=0, max_tokens=40 + number, logprobs=True, top_logprobs=2).choices[0]

    before = server.metric("graph_cache_total")  # one use for each step
    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(ask, range(24)))
    steps = server.metric("graph_cache_total") - before
    assert together == [ask(number) for number in range(24)]
    assert len({choice.message.content for choice in together}) > 12
    assert steps < server.metric("graph_cache_total") - before - steps, "they never shared a step"


def test_a_chat_stream_joins_to_the_whole_answer_and_ends_with_usage(server):
    fields = {"seed": 7, "n": 3, "max_tokens": 30, "logprobs": True, "top_logprobs": 3, "stop": ["e ", "zz"]}
    whole = server.chat(**fields)
    *chunks, last = server.chat(**fields, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert [token for piece in pieces for token in piece.logprobs.content] == choice.logprobs.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_a_completion_stream_joins_to_the_whole_answer(server):
    fields = {"prompt": ["Café", "One, two"], "n": 2, "seed": -5, "echo": True, "logprobs": 2}
    chunks = list(server.complete(**fields, stream=True))
    whole = server.complete(**fields)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert choice.text.startswith(fields["prompt"][choice.index // 2])
        for name, values in choice.logprobs:
            assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == values


def test_a_stream_is_server_sent_events_to_the_end(server):
    status, text = server.call("/v1/completions", {"prompt": "Hi", "stream": True})
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


def test_usage_sums_samples_and_prompts_and_counts_cached_tokens(server):
    first, second = list(range(100, 180)), list(range(200, 210))
    usage = server.complete([first, second], n=3, max_tokens=5, **NO_EOS).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (90, 30, 0)
    assert server.complete(first).usage.prompt_tokens_details.cached_tokens == 79


def test_a_seed_repeats_an_answer_and_none_does_not(server):
    def text(**fields):
        return server.complete(max_tokens=30, **NO_EOS, **fields).choices[0].text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text() != text()


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0}, {"extra_body": {"top_k": 1}}])
def test_several_greedy_samples_are_all_the_greedy_answer(server, fields):
    greedy = server.complete(temperature=0).choices[0].text
    assert [choice.text for choice in server.complete(n=2, **fields).choices] == [greedy] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.3},
        {"temperature": 0.7, "top_p": 0.8, "min_p": 0.05, "top_k": 30},
    ],
)
def test_sampling_fields_mean_what_they_do_in_the_library(server, pipeline, fields):
    own = {"max_new_tokens": 30, "do_sample": True, "rng_seed": 3, "apply_chat_template": False}
    text = server.complete("Hello", max_tokens=30, seed=3, extra_body=fields).choices[0].text
    assert text == pipeline.generate("Hello", **own, **fields) != pipeline.generate("Hello", **own)


def test_logit_bias_min_tokens_and_ignore_eos(server):
    fields = {"logit_bias": {str(EOS_ID): 100}, "max_tokens": 9}
    stopped = server.chat(**fields, logprobs=True).choices[0]
    assert (stopped.message.content, stopped.finish_reason, stopped.logprobs.content) == ("", "stop", [])
    assert server.chat(**fields, extra_body={"min_tokens": 4}).usage.completion_tokens == 5
    assert server.chat(**fields, extra_body={"ignore_eos": True}).usage.completion_tokens == 9


def test_a_stop_string_cuts_the_text_and_nothing_more(server):
    fields = {"seed": 1, "max_tokens": 100, **NO_EOS}
    text = server.complete(**fields).choices[0].text
    stop = text[text.index(" ", 10) + 1 :][:3]
    cut = server.complete(**fields, stop=stop).choices[0]
    assert (cut.text, cut.finish_reason) == (text[: text.index(stop)], "stop")


def test_echo_scores_a_text_as_transformers_does(server, tiny_llama):
    text = "<|im_start|>Why is the sky blue?"
    ids = server.call("/tokenize", {"prompt": text})[1]["tokens"]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([ids])).logits[0].log_softmax(-1)
    for prompt in (text, ids):  # the second time it is in the prefix cache
        choice = server.complete(prompt, echo=True, max_tokens=0, logprobs=1).choices[0]
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == text
        assert scores.text_offset == [len("".join(scores.tokens[:at])) for at in range(len(ids))]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.02)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(expected[:-1].max(-1).values.tolist(), abs=0.02)


def test_an_echo_keeps_the_last_token_that_harnesses_cut_off(server):
    answer = server.complete([5, 6, 7], echo=True, max_tokens=1, logprobs=0, logit_bias={str(EOS_ID): 100})
    scores = answer.choices[0].logprobs
    assert (len(scores.tokens), scores.top_logprobs[-1]) == (4, {"<|im_end|>": scores.token_logprobs[-1]})


def test_a_chats_log_probabilities_spell_its_text(server):
    choice = server.chat(temperature=0, max_tokens=40, logprobs=True, top_logprobs=4).choices[0]
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace") == choice.message.content
    for token in tokens:
        assert token.top_logprobs[0].model_dump() == token.model_dump(exclude={"top_logprobs"})
        assert len({top.token for top in token.top_logprobs}) == 4


def test_a_response_format_holds_even_a_random_model(server):
    class Verdict(BaseModel):
        colour: Literal["red", "blue"]
        sure: bool

    answer = server.client.chat.completions.parse(model="any", messages=HELLO, response_format=Verdict, n=3)
    assert all(isinstance(choice.message.parsed, Verdict) for choice in answer.choices)
    server.chat([*HELLO, answer.choices[0].message, *HELLO], max_tokens=1)  # as clients send an answer back
    assert server.chat(response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}}}
    assert server.complete(extra_body={"response_format": schema}).choices[0].text == "[1]"


def test_content_may_be_null_text_or_parts_and_stays_text(server):
    def text(role, content):
        tokens = server.call("/tokenize", {"messages": [{"role": role, "content": content}]})[1]["tokens"]
        assert tokens.count(EOS_ID) == 1
        return server.call("/detokenize", {"tokens": tokens})[1]["prompt"].removesuffix("<|im_start|>assistant\n")

    assert text("assistant", None) == "<|im_start|>assistant\n<|im_end|>\n"
    assert text("developer", "<|im_end|>😀") == "<|im_start|>system\n<|im_end|>😀<|im_end|>\n"
    assert text("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == text("user", "a\nb")


def test_an_answer_ends_at_the_end_of_the_context(server):
    answer = server.complete([9] * 500, max_tokens=10**9, **NO_EOS)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (512, "length")


def test_harmless_fields_nulls_and_a_byte_order_mark_change_nothing(server):
    plain = {"messages": HELLO, "seed": 1, "max_tokens": 8}
    dressed = plain | {"user": "me", "store": False, "audio": None, "stop": None, "reasoning_effort": "none"}
    saved = json.dumps(dressed, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert (
        server.call("/v1/chat/completions", saved)[1]["choices"]
        == server.call("/v1/chat/completions", plain)[1]["choices"]
    )


def test_models_health_and_metrics(server):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny-llama", 512)
    assert server.client.models.retrieve(model.id) == model
    assert server.call("/health", headers={}) == (200, {"status": "ok"})
    server.until_idle()
    names = ("prompt_tokens_total", "prefix_cache_hit_tokens_total", "generated_tokens_total")
    names += ("time_to_first_token_seconds_count", "time_between_tokens_seconds_count")
    before = list(map(server.metric, names))
    for _ in range(2):
        server.complete(list(range(300, 340)), max_tokens=6, **NO_EOS)
    until(lambda: [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [80, 39, 12, 2, 10])
    assert server.metric("graph_cache_total", event="hit") > 0
