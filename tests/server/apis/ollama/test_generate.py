"""/api/generate, and the fields that it shares with /api/chat."""

import json
from contextlib import closing

import ollama
import pytest

from relume.loading.options import LoadOptions
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from tests.support.ollama_client import client_of, seen
from tests.support.server import HELLO, Actor, core_of, hosting, make_tokenizer, scripted
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

OLLAMAS_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}


def test_a_prompt_is_one_turn_of_a_chat(stage):
    client = client_of(stage)
    stage.actor.learn("Hm.</think>Blue, mostly.")
    whole = client.generate("any", "Why?", system="Be brief.", think=True)
    assert (whole.thinking, whole.response, whole.done_reason) == ("Hm.", "Blue, mostly.", "stop")
    assert seen(stage).startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>")
    *pieces, last = client.generate("any", "Why?", system="Be brief.", think=True, stream=True)
    assert "".join(piece.response for piece in pieces) == whole.response and last.context == whole.context


@pytest.mark.parametrize(
    ("system", "later", "limit"), [("", "", -1), ("Be brief.", "Be brief.", 1), ("A.", "Be kind.", -1)]
)
def test_a_context_gives_the_prompt_of_the_whole_chat(tmp_path, system, later, limit):
    template = "{% if messages[0].role != 'system' %}By default, help.{% endif %}" + CHAT_TEMPLATE
    with scripted(make_tokenizer(tmp_path, template)) as server:
        client = client_of(server)
        server.actor.learn("So blue.")
        first = client.generate("any", "Why?", system=system, options={"num_predict": limit})
        server.actor.learn("Yes.")
        assert client.generate("any", "Sure?", system=later, context=first.context).response == "Yes."
        turns = [("system", system), ("user", "Why?"), ("assistant", first.response)]
        turns += [("system", later * (later != system)), ("user", "Sure?")]
        chat = [{"role": role, "content": text} for role, text in turns if text]
        assert seen(server) == server.core.tokenizer.apply_chat_template(chat, add_generation_prompt=True)


def test_a_raw_prompt_and_its_answer_stay_as_they_are(stage):
    stage.actor.learn("<think>Hm.</think> more")
    answer = client_of(stage).generate("any", "<|im_start|>Some", raw=True)
    assert (seen(stage), answer.response, answer.context) == ("<|im_start|>Some", "<think>Hm.</think> more", None)
    stage.actor.learn("No.")
    assert client_of(stage).generate("any", "Some", raw=True, format={"const": 7}).response == "7"


def test_a_model_without_a_template_continues_the_prompt(tmp_path):
    with scripted(make_tokenizer(tmp_path, "")) as server:
        server.actor.learn(" more")
        assert (client_of(server).generate("any", "Some").response, seen(server)) == (" more", "Some")
        with pytest.raises(ollama.ResponseError, match="system cannot be used with a model that has no chat template"):
            client_of(server).generate("any", "Some", system="Be brief.")


def test_a_suffix_makes_a_gap_to_fill(tmp_path, stage):
    tokens = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"
    actor = Actor(make_tokenizer(tmp_path, added=tokens))
    actor.learn(" = 1<|file_sep|>more")
    with hosting(core_of(actor), fills_gaps=True) as server:
        client = client_of(server)
        assert "insert" in client.show("any").capabilities
        answer = client.generate("any", "x", suffix="\ny", logprobs=True)
        assert answer.response == "".join(each.token for each in answer.logprobs) == " = 1"
        assert actor.tokenizer.decode(actor.prompt, False) == "<|fim_prefix|>x<|fim_suffix|>\ny<|fim_middle|>"
    with pytest.raises(ollama.ResponseError, match="no fill-in-the-middle tokens"):
        client_of(stage).generate("any", "x", suffix="y")


def test_curl_gets_json_lines_by_default(stage):
    stage.actor.learn("Blue, mostly.")
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    with closing(stage.send("/api/generate", {"model": "any", "prompt": "Why?"}, as_curl)) as connection:
        response = connection.getresponse()
        *pieces, last = map(json.loads, response.read().splitlines())
    assert response.headers.get_content_type() == "application/x-ndjson"
    assert "".join(piece["response"] for piece in pieces) == "Blue, mostly." and last["done"]
    assert last["prompt_eval_count"] == len(stage.actor.prompt)
    assert last["eval_count"] == len(stage.core.tokenizer.encode_ids("Blue, mostly.")) + 1
    parts = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert min(parts) > 0 and sum(parts) < last["total_duration"]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"temperature": 1.5}, {}),
        ({"top_k": 3.0}, {"top_k": 3}),
        ({"top_p": 0.2}, {}),
        ({"min_p": 0.9}, {}),
        ({"seed": 6}, {}),
        ({"presence_penalty": -2}, {}),
        ({"frequency_penalty": -2}, {}),
        ({"repeat_penalty": 0.1}, {"repeat_penalty": 0.1, "repeat_last_n": 64}),
        ({"repeat_penalty": 0.1, "repeat_last_n": 2}, {}),
        ({"repeat_penalty": 0.1, "repeat_last_n": 0}, {"seed": 5}),
    ],
)
def test_options_mean_what_openais_fields_do(server, options, fields):
    def openai(**fields):
        return server.chat(max_tokens=24, extra_body={"seed": 5} | OLLAMAS_DEFAULTS | fields).choices[0].message.content

    said = client_of(server).chat("any", HELLO, options={"seed": 5, "num_predict": 24} | options).message.content
    assert said == openai(**fields or options)
    assert (said == openai()) == (options.get("repeat_last_n") == 0)


def test_a_models_own_sampler_comes_before_ollamas(tmp_path):
    model = tiny_model("llama").save(tmp_path / "model")
    (model / "generation_config.json").write_text('{"top_k": 200}')
    with hosting(Core.load(model, Properties(LoadOptions(threads=1)))) as server:
        said = client_of(server).chat("any", HELLO, options={"seed": 5, "num_predict": 24}).message.content
        own, ollamas = (server.chat(max_tokens=24, seed=5, extra_body=fields) for fields in ({}, OLLAMAS_DEFAULTS))
        assert said == own.choices[0].message.content != ollamas.choices[0].message.content


@pytest.mark.parametrize("count", [-1, -2])
def test_a_negative_limit_is_the_rest_of_the_context(server, count):
    prompt = "sky " * 400
    prompt = server.call("/detokenize", {"tokens": server.call("/tokenize", {"prompt": prompt})[1]["tokens"][:500]})[1]
    answer = client_of(server).generate("any", prompt["prompt"], raw=True, options={"num_predict": count, "seed": 1})
    assert answer.done_reason == "length" and answer.prompt_eval_count + answer.eval_count in (512, 513)


def test_log_probabilities_are_openais(server):
    expected = server.chat(max_tokens=5, temperature=0, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    fields = {"options": {"num_predict": 5, "temperature": 0}, "logprobs": True, "top_logprobs": 2}
    client = client_of(server)
    streamed = [each for piece in client.chat("any", HELLO, stream=True, **fields) for each in piece.logprobs or ()]

    def numbers(rows):
        return [(row.logprob, [each.logprob for each in row.top_logprobs]) for row in rows]

    assert numbers(streamed) == numbers(client.generate("any", "Hello there", **fields).logprobs) == numbers(expected)


def test_what_has_no_effect_is_named(stage):
    options = {"num_ctx": 2048, "num_gpu": 1, "num_thread": 2, "num_keep": 4, "mirostat": 0}
    body = {
        "prompt": "Why?",
        "options": options,
        "keep_alive": "1h30m",
        "truncate": True,
        "shift": False,
        "think": "max",
    }
    with closing(stage.send("/api/generate", body)) as connection:
        named = set(connection.getresponse().headers["x-relume-ignored"].split(", "))
    assert named == {"keep_alive", "truncate", "think", *(f"options.{name}" for name in options if name != "mirostat")}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat is not supported"),
        ({"options": {"typical_p": 0.7}}, "options.typical_p is not supported"),
        ({"options": {"temprature": 1}}, "did you mean temperature"),
        ({"options": {"num_predict": 0}}, "options.num_predict: Input should be at least 1"),
        ({"options": {"top_k": 1.5}}, "options.top_k"),
        ({"format": "yaml"}, "format: "),
        ({"think": "hard"}, "think: "),
        ({"keep_alive": "soon"}, "keep_alive: Input should be a number of seconds"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"raw": True, "system": "Be brief."}, "system cannot be used beside raw"),
        ({"context": [10**6]}, "outside the vocabulary"),
        ({"context": [5] * 4096}, "maximum context length is 4096"),
        ({"prompt": "sky " * 9000}, "4096"),
    ],
)
def test_refusals_have_ollamas_shape(stage, fields, words):
    status, body = stage.call("/api/generate", {"prompt": "Why?"} | fields)
    assert status == 400 and list(body) == ["error"] and words in body["error"]
