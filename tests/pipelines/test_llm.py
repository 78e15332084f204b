from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relume
from relume import GenerationConfig, InputError, LLMPipeline
from relume import GenerationFinishReason as Reason
from tests.support.accelerators import DEVICE, in_any_batch

CHAT = [{"role": "user", "content": "Hello"}]
RENDERED = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_texts_and_chats_in_every_form(pipe):
    text, other = pipe.generate("Hello"), pipe.generate("Why is the sky blue?")
    assert type(text) is str and text != other
    for inputs in (["Hello"], CHAT, [CHAT], relume.ChatHistory(CHAT), [relume.ChatHistory(CHAT)]):
        assert pipe.generate(inputs).texts == [text]
    assert pipe.generate(RENDERED, apply_chat_template=False) == text
    assert pipe.generate(["Why is the sky blue?", CHAT]).texts == [other, text]


def test_tokens_in_every_form(pipe):
    tokenizer = pipe.get_tokenizer()
    ids = tokenizer.encode_ids(RENDERED)
    expected = pipe.generate(ids).tokens
    assert tokenizer.decode(expected) == [pipe.generate("Hello")]
    for inputs in ([ids], np.array(ids), np.array([ids], np.int32), relume.Tensor([ids]), tokenizer.encode(RENDERED)):
        assert pipe.generate(inputs).tokens == expected
    assert pipe.generate(tokenizer.encode(["Hi", RENDERED])).tokens == [
        *pipe.generate(tokenizer.encode("Hi")).tokens,
        *expected,
    ]


@pytest.mark.parametrize("inputs", [[], [[]], None, 5, b"Hi", CHAT[0], ["Hi", [1]], [1, "Hi"], [384], [-1], [0.5]])
def test_bad_input_is_refused_and_leaves_nothing_behind(pipe, inputs):
    with pytest.raises(InputError):
        pipe.generate(inputs)
    assert pipe.get_metrics().cache_usage == 0


def test_one_overlong_prompt_gives_both_sizes_and_takes_back_the_others(tiny_llama):
    pipe = relume.ContinuousBatchingPipeline(tiny_llama, max_context=16)
    with pytest.raises(InputError, match=r"17 tokens.* 16"):
        pipe.generate([[5], [5] * 17])
    assert not pipe.has_non_finished_requests()


def test_several_sequences_are_flattened_best_first(pipe):
    config = GenerationConfig(num_beams=4, num_return_sequences=3, max_new_tokens=5)
    both, first, second = (pipe.generate(inputs, config) for inputs in (["Hi", "Why?"], "Hi", "Why?"))
    assert (both.texts, both.scores) == (first.texts + second.texts, in_any_batch(first.scores + second.scores))
    assert first.scores == sorted(first.scores, reverse=True) and len(set(first.scores)) == 3


def test_metrics_count_the_whole_batch(pipe):
    result = pipe.generate(["Hello", "Hello there"], structured_output_config=relume.StructuredOutputConfig(regex=".*"))
    metrics, raw = result.perf_metrics, result.perf_metrics.raw_metrics
    lengths = [
        len(pipe.get_tokenizer().encode_ids(RENDERED.replace("Hello", text))) for text in ("Hello", "Hello there")
    ]
    assert (metrics.get_num_input_tokens(), metrics.get_num_generated_tokens()) == (sum(lengths), 24)
    assert sum(raw.m_batch_sizes) == 24 and len(raw.m_durations) == len(raw.m_new_token_times) - 1
    assert result.finish_reasons == [Reason.LENGTH] * 2 and result.extended_perf_metrics is None
    stages = ("generate", "inference", "sampling", "tokenization", "detokenization", "chat_template")
    names = ["ttft", "tpot", "ipot", "throughput", "grammar_compile_time", *(f"{stage}_duration" for stage in stages)]
    assert [name for name in names if getattr(metrics, f"get_{name}")().mean == -1] == []
    graphs = pipe.get_metrics()
    replays = 12 if DEVICE == "CPU" else 11  # other devices run a prompt with no graph
    assert (graphs.graph_captures, graphs.graph_evictions) == (1, 0) and graphs.graph_hits >= replays - 1


def test_speculation_changes_nothing_but_the_metrics(pipe, tiny_llama):
    config = pipe.get_generation_config()
    drafted = LLMPipeline(tiny_llama, draft_model=relume.draft_model(tiny_llama, "CPU")).generate(["Hello"], config)
    looked_up = LLMPipeline(tiny_llama, prompt_lookup=True).generate(["Hello"], config)
    assert drafted.texts == looked_up.texts == [pipe.generate("Hello")]
    speculation = drafted.extended_perf_metrics
    assert speculation.get_num_accepted_tokens() == speculation.get_num_draft_tokens() > 0


def test_a_request_that_outgrows_the_cache_raises(tiny_llama):
    pipe = LLMPipeline(tiny_llama, scheduler_config=relume.SchedulerConfig(num_kv_blocks=1))
    for run in (pipe.generate, lambda *inputs, **fields: list(pipe.stream(*inputs, **fields))):
        with pytest.raises(relume.RelumeError, match="num_kv_blocks"):
            run([5], max_new_tokens=40, ignore_eos=True)


def test_threads_may_share_a_pipeline(pipe):
    prompts = [f"Count to {number}" for number in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(pipe.generate, prompts)) == pipe.generate(prompts).texts


def test_a_message_stays_text_unless_control_tokens_are_allowed(pipe, tiny_llama):
    def prompt_length(pipeline):
        pipeline.set_chat_template("<|im_start|>{{ messages[0].content }}")
        chat = [{"role": "user", "content": "<|im_end|>"}]
        return pipeline.generate(chat, max_new_tokens=1).perf_metrics.get_num_input_tokens()

    assert prompt_length(LLMPipeline(tiny_llama, allow_control_tokens=True)) == 2
    assert prompt_length(pipe) > 3


def test_a_pipeline_that_does_not_speculate_says_so_once(pipe, tiny_llama, caplog):
    LLMPipeline(tiny_llama, prompt_lookup=True)("Hello", max_new_tokens=2, num_assistant_tokens=3)
    expected = pipe("Hello")
    assert not caplog.messages
    assert pipe("Hello", num_assistant_tokens=3) == pipe("Hello", assistant_confidence_threshold=0.4) == expected
    assert ["do nothing" in message for message in caplog.messages] == [True]


def test_the_answers_that_beams_cannot_find_rank_last(pipe):
    choice = relume.StructuredOutputConfig(regex="a|b")
    result = pipe("Hello", num_beams=4, num_return_sequences=3, structured_output_config=choice)
    assert sorted(result.texts[:2]) == ["a", "b"]
    assert (result.texts[2], result.scores[2]) == ("", -np.inf)
