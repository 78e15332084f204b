import json
import re

import pytest

from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError
from relume.types.statuses import GenerationFinishReason as Reason
from relume.types.statuses import GenerationStatus as Status
from relume.types.structured_output import StructuredOutputConfig as Structure
from tests.support.fake_engine import FakeModel, add, fake_engine, finish
from tests.support.tiny_tokenizer import EOS_ID, PAD_ID, VOCAB_SIZE

SAMPLES = {"do_sample": True, "temperature": 2.0, "num_return_sequences": 4}
BEAMS = {"num_beams": 3, "num_return_sequences": 3}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return fake_engine(FakeModel(VOCAB_SIZE + 40, tokenizer=Tokenizer(tiny_llama)), prompt_lookup=True)  # padded


def start(engine, structure, **fields):
    fields = {"max_new_tokens": 60, "stop_token_ids": {EOS_ID}, **fields}
    return add(engine, [5, 6], text=True, structured_output_config=structure, **fields)


def outputs(engine, structure, **fields):
    request = start(engine, structure, **fields)
    finish(engine)
    assert {output.finish_reason for output in request.results()} == {Reason.STOP}, request.reason
    return request.results()


@pytest.mark.parametrize("mode", [{}, SAMPLES, BEAMS], ids=["greedy", "samples", "beams"])
def test_every_sequence_follows_the_schema(engine, mode):
    properties = {"ready": {"type": "boolean"}, "count": {"type": "integer", "minimum": 3, "maximum": 40}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    for output in outputs(engine, Structure(json_schema=schema), **mode):
        value = json.loads(output.text)
        assert list(value) == ["ready", "count"] and isinstance(value["ready"], bool) and 3 <= value["count"] <= 40
        assert output.generated_ids[-1] == EOS_ID


@pytest.mark.parametrize(
    "structure",
    [
        Structure(regex=r"(yes|né)-[0-9]{2}"),
        Structure(grammar='root ::= word "-" [0-9] [0-9]\nword ::= "yes" | "né"'),
        Structure(grammar='start: ("yes" | "né") "-" /[0-9]{2}/'),
    ],
    ids=["regex", "gbnf", "lark"],
)
def test_regexes_and_grammars(engine, structure):
    texts = {output.text for output in outputs(engine, structure, **SAMPLES)}
    assert len(texts) > 1 and all(re.fullmatch(r"(yes|né)-[0-9]{2}", text) for text in texts)


def test_the_requests_own_stop_ids_end_the_grammar(engine):
    biases = {EOS_ID: 90.0, PAD_ID: 50.0}
    (output,) = outputs(engine, Structure(regex="a{3,}"), stop_token_ids={PAD_ID}, logit_bias=biases)
    assert (output.text, output.generated_ids[-1]) == ("aaa", PAD_ID)


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_new_tokens": 30}], ids=str)
def test_a_complete_text_ends_even_where_no_stop_id_may_follow(engine, fields):
    assert outputs(engine, Structure(regex="abc"), **fields)[0].text == "abc"


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("regex", "(a"),
        ("json_schema", '{"type": "nonsense"}'),
        ("json_schema", '{"type": "integer", "minimum": 5, "maximum": 1}'),
        ("json_schema", '{"type": "array", "uniqueItems": true}'),
        ("grammar", "root ::= missing"),
        ("grammar", 'other ::= "a"'),
        ("grammar", ""),
    ],
)
def test_a_bad_one_is_refused_on_entry_in_one_line(engine, field, text):
    with pytest.raises(ConfigError, match=rf"\Athe {field} cannot be used: .+\Z"):
        start(engine, Structure(**{field: text}))


def test_a_dead_end_fails_only_its_request(engine):
    banned = dict.fromkeys(range(3, VOCAB_SIZE), -float("inf"))
    stuck, free = start(engine, Structure(regex="a"), logit_bias=banned), start(engine, Structure(regex="a"))
    finish(engine)
    assert (stuck.status, free.status) == (Status.IGNORED, Status.FINISHED)
