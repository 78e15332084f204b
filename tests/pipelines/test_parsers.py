import json
from itertools import product
from types import SimpleNamespace

import pydantic
import pytest

import relume
from relume import GenerationFinishReason, StreamingStatus
from relume import StructuredOutputConfig as S
from relume.missing_names import FEATURE_OF
from relume.pipelines.base import Pipeline
from relume.pipelines.parsers import results
from tests.support.server import Actor, core_of, make_tokenizer
from tests.support.tiny_tokenizer import CHAT_TEMPLATE
from tests.support.tiny_vlms import picture, tiny_vlm

CHAT = [{"role": "user", "content": "Go."}]
OPTIONS = list(product([True, False], repeat=2))
THOUGHTS = ["".join(parts) for parts in product(["", "a <", "<think>", "</think>"], repeat=4)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("parsers"), CHAT_TEMPLATE, ["<think>", "</think>"], ["[CALL]"])


@pytest.fixture(scope="module")
def saying(tokenizer):
    """Gives a pipeline whose model wants to answer with a line."""
    actor, pipe = Actor(tokenizer), relume.LLMPipeline.__new__(relume.LLMPipeline)
    Pipeline.__init__(pipe, core_of(actor))
    pipe.set_generation_config(relume.GenerationConfig(max_new_tokens=80))
    with pipe:
        yield lambda line: actor.learn(line) or pipe


def parsed(parser, text):
    parser.parse(message := {"content": text})
    return message


class Pieces(relume.TextParserStreamer):
    def reset(self):
        super().reset()
        self.pieces = []

    def write(self, message):
        self.pieces.append(message)


def test_reasoning():
    text = "a<think>b</think>c</think>"
    assert parsed(relume.Phi4ReasoningParser(), text) == {"content": text, "reasoning_content": "b"}
    assert parsed(relume.DeepSeekR1ReasoningParser(), text)["reasoning_content"] == "a<think>b"
    assert parsed(relume.ReasoningParser(True, False), text) == {"content": "ac</think>", "reasoning_content": "b"}
    assert parsed(relume.ReasoningParser(False, False), "cut") == {"content": "", "reasoning_content": "cut"}


@pytest.mark.parametrize("options", OPTIONS)
def test_a_streamed_thought_is_the_same_however_it_is_cut(tokenizer, options):
    streamer = Pieces(tokenizer, [relume.ReasoningIncrementalParser(*options)])
    for text, size in product(THOUGHTS, (1, 5, 100)):
        streamer.reset()
        for at in range(0, len(text), size):
            streamer._write(text[at : at + size])
        streamer.end()
        expected = parsed(relume.ReasoningParser(*options), text)
        before, opened, thought = text.partition("<think>")
        if options[0] and opened and "</think>" not in thought:  # a stream cannot know that it will stay open
            expected = {"content": text if options[1] else before, "reasoning_content": thought}
        assert {"reasoning_content": ""} | streamer.get_parsed_message() == expected
        assert "".join(piece["content"] for piece in streamer.pieces) == expected["content"]


F, G = {"name": "f", "arguments": {"a": "x)]}", "b": [1, None]}}, {"name": "g", "arguments": {}}


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        (relume.Llama3JsonToolParser, f"So: {json.dumps(F)}; {json.dumps(G)}<|eom_id|>", [F, G]),
        (relume.Llama3JsonToolParser, f"In {{braces}}: {json.dumps(G)}", [G]),
        (relume.Llama3JsonToolParser, json.dumps(F)[:-1], None),
        (relume.Llama3JsonToolParser, '{"name": oops, "arguments": {"a": 1}}', None),
        (relume.Llama3JsonToolParser, '{"a":' * 1000, None),
        (relume.Llama3PythonicToolParser, "[1] [see] [f(a='x)]}', b=[1, None]), g()] done", [F, G]),
        (relume.Llama3PythonicToolParser, '[f(a="x"', None),
        (relume.Llama3PythonicToolParser, "[] [f(1)]", None),
    ],
    ids=range(8),
)
def test_tool_calls(parser, text, calls):
    assert parsed(parser(), text) == {"content": text} | ({"tool_calls": calls} if calls else {})


class Extracted(pydantic.BaseModel):
    tool_calls: list[str]
    content: str | None = None


VLLM_TOOLS = SimpleNamespace(extract_tool_calls=lambda text, request: Extracted(tool_calls=[text]))
VLLM_THOUGHTS = SimpleNamespace(extract_reasoning=lambda text, request: tuple(text.split("|")))


def test_vllms_parsers():
    both = relume.VLLMParserWrapper(SimpleNamespace(**vars(VLLM_TOOLS), **vars(VLLM_THOUGHTS)))
    assert parsed(both, "a|b") == {"reasoning": "a", "tool_calls": ["b"], "content": None}


def test_a_configs_parsers_run_in_order_and_after_a_streamers(saying, tokenizer):
    line, expected = "<think>[f()]</think>[g()] é<", {"content": "[g()] é<", "reasoning_content": "[f()]"}
    tools, expected["tool_calls"] = relume.Llama3PythonicToolParser(), [G]
    assert saying(line).generate(CHAT).parsed == []
    assert saying(line).generate([CHAT], parsers=[relume.ReasoningParser(True, False), tools]).parsed == [expected]
    streamer = Pieces(tokenizer, [relume.ReasoningIncrementalParser(True, False)])
    for _ in range(2):
        assert saying(line).generate(CHAT, streamer=streamer, parsers=[tools]).parsed == [expected]
    assert saying("a <thi").generate(CHAT, streamer=streamer).parsed == [{"content": "a <thi"}]
    assert saying("one. two").generate(CHAT, streamer=streamer, stop_strings={"."}).parsed == [{"content": "one"}]


def test_a_parser_gets_the_tokens_and_may_end_the_answer(saying, tokenizer):
    class UntilBracket(relume.IncrementalParser):
        def parse(self, delta_message, delta_text, delta_tokens=None):
            delta_message["seen"] = {"tokens": delta_tokens}
            if "]" in delta_text:
                self.set_status(StreamingStatus.TOOL_CALL_STOP)
            return delta_text.upper()

    streamer = Pieces(tokenizer, [UntilBracket()])
    for _ in range(2):
        result = saying("[ж] and more").generate(CHAT, streamer=streamer)
        assert result.parsed == [{"content": "[Ж]", "seen": {"tokens": tokenizer.encode_ids("[ж]")}}]
        assert (result.texts, result.finish_reasons) == (["[ж]"], [GenerationFinishReason.TOOL_CALL])


def test_answers_about_pictures_are_parsed(tmp_path):
    with relume.VLMPipeline(tiny_vlm().save(tmp_path), threads=1) as pipe:
        result = pipe.generate("Go.", [picture()], max_new_tokens=3, parsers=[relume.DeepSeekR1ReasoningParser()])
    assert result.parsed == [{"content": result.texts[0], "reasoning_content": result.texts[0]}]


def test_a_result_without_room_for_it_is_warned_of_once(saying, caplog):
    results._warn_once.cache_clear()
    for _ in range(2):
        assert saying("a").generate("Go.", parsers=[relume.ReasoningParser()]) == "a"
    assert caplog.text.count("has no `parsed`") == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: relume.GenerationConfig(parsers=[relume.ReasoningIncrementalParser()]), "instances of Parser"),
        (lambda tokenizer: Pieces(tokenizer, [relume.ReasoningParser()]), "instances of IncrementalParser"),
        (lambda _: relume.ReasoningParser(close_tag=""), "close_tag must be a non-empty text"),
        (lambda _: relume.ReasoningParser().parse({}), '"content" is a text'),
        (lambda _: relume.VLLMParserWrapper(object()), "has neither"),
        (lambda _: parsed(relume.VLLMParserWrapper(VLLM_THOUGHTS), "a"), "must return .reasoning, content."),
    ],
)
def test_mistakes(tokenizer, mistake, message):
    with pytest.raises(relume.RelumeError, match=message):
        mistake(tokenizer)


def test_tags_force_and_show_their_special_tokens(saying):
    tags = S.TriggeredTags(["[CALL]"], [S.Tag("[CALL]", S.JSONSchema({"const": [1]}), "<think>")])
    for structure in (S(structural_tags_config=tags), S(compound_grammar=tags)):
        assert saying("So [CALL]no").generate("Go.", structured_output_config=structure) == "So [CALL][1]<think>"


@pytest.mark.parametrize("stop", ["<|im_end|>", "<|endoftext|>"])
def test_a_tag_may_end_with_a_stop_token(saying, tokenizer, stop):
    structure, stop_ids = S(structural_tags_config=S.Tag("a", S.Regex("b+"), stop)), set(tokenizer.encode_ids(stop))
    result = saying(f"abb{stop}").generate(CHAT, structured_output_config=structure, stop_token_ids=stop_ids)
    assert (result.texts, result.finish_reasons) == (["abb"], [GenerationFinishReason.STOP])


def test_a_faulty_regex_in_a_tag_is_refused(saying):
    with pytest.raises(relume.ConfigError, match="unclosed group"):
        saying("").generate("Go.", structured_output_config=S(structural_tags_config=S.Regex("(a")))


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.setenv("CI", "true")  # otherwise importing OpenVINO may report its use to Intel
    import openvino_genai

    return openvino_genai


@pytest.mark.peer
def test_openvino_genais_parsers_find_the_same(peer):
    def program(api):
        found = [parsed(api.VLLMParserWrapper(each), "a|b") for each in (VLLM_TOOLS, VLLM_THOUGHTS)]
        for text in ("No call.", f"<|python_tag|>{json.dumps(F)}<|eom_id|>", '{"function": {"name": "é"}}'):
            found.append(parsed(api.Llama3JsonToolParser(), text))
        for text in ("No call.", 'So [get_weather(city="New York, NY", unit = "celsius")]<|eom_id|>'):
            found.append(parsed(api.Llama3PythonicToolParser(), text))
        for options in OPTIONS:
            # It overlooks a thought that follows a stray closer.
            texts = [text for text in THOUGHTS if not (options[0] and "</think>" in text.partition("<think>")[0])]
            found += [parsed(api.ReasoningParser(*options), text) for text in texts]
            parser = api.ReasoningIncrementalParser(*options)
            for piece in ("<th", "ink>a", " <", "b</", "think", ">c", "</think>")[not options[0] :]:
                found.append((parser.parse(delta := {}, piece), delta.get("reasoning_content", "")))
        return found

    assert program(relume) == program(peer)


@pytest.mark.peer
def test_each_name_of_openvino_genai_is_there_or_explained(peer):
    names = {name for module in (peer, peer.py_openvino_genai) for name in dir(module) if name[0].isupper()}
    assert names - set(relume.__all__) == FEATURE_OF.keys()
    assert {name for name in dir(peer.StructuredOutputConfig) if name[0] != "_"} <= set(dir(S))
