from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relume
from relume import ContinuousBatchingPipeline, GenerationConfig, RelumeError, SchedulerConfig
from relume import GenerationFinishReason as Reason
from relume import GenerationStatus as Status
from tests.support.accelerators import in_any_batch

GREEDY = GenerationConfig(max_new_tokens=8, ignore_eos=True)
SAMPLES = GenerationConfig(max_new_tokens=8, ignore_eos=True, do_sample=True, num_return_sequences=3)


@pytest.fixture
def batcher(tiny_llama):
    return ContinuousBatchingPipeline(tiny_llama, SchedulerConfig(), threads=1)


def finish(pipeline):
    while pipeline.has_non_finished_requests():
        pipeline.step()


def test_generate_mixes_modes_and_answers_as_llm_pipeline_does(batcher, pipe):
    prompts, configs = ["Hi", "Why is the sky blue?", "Ho"], [GREEDY, SAMPLES, GenerationConfig.beam_search()]
    results = batcher.generate(prompts=prompts, generation_config=configs)
    for index, result in enumerate(results):
        alone = pipe.generate([prompts[index]], configs[index])
        assert (result.m_request_id, result.m_status) == (index, Status.FINISHED)
        assert (result.get_generation_ids(), result.m_scores) == (alone.texts, in_any_batch(alone.scores))
        assert result.perf_metrics.get_num_input_tokens() == alone.perf_metrics.get_num_input_tokens()
    with pytest.raises(relume.ConfigError, match="3 prompts but 1 configs"):
        batcher.generate(prompts, [GREEDY])


def test_a_handle_gives_new_tokens_and_a_text_gets_no_template(batcher):
    ids = batcher.get_tokenizer().encode("Hello").input_ids
    expected = batcher.generate([ids], [GREEDY])[0].m_generation_ids
    handle, tokens = batcher.add_request(0, "Hello", GREEDY), []
    with pytest.raises(RelumeError, match="ended"):
        handle.get_perf_metrics()
    with pytest.raises(RelumeError, match="unfinished"):
        batcher.generate("Hi", GREEDY)
    while batcher.has_non_finished_requests():
        assert not handle.can_read()
        batcher.step()
        tokens.append(handle.read()[0].generated_ids)
    assert tokens == [[token] for token in expected[0]]
    assert (handle.read(), handle.read_all(), handle.get_status()) == ({}, [], Status.FINISHED)
    assert handle.get_perf_metrics().get_num_generated_tokens() == 8


def test_samples_arrive_once_and_best_first(batcher):
    handle = batcher.add_request(0, input_ids=np.array([[5, 6]]), generation_config=SAMPLES, logprobs=2)
    while batcher.has_non_finished_requests():
        assert not handle.can_read()
        batcher.step()
    outputs = handle.read_all()
    assert [[len(top) for top in output.top_log_probs] for output in outputs] == [[2] * 8] * 3
    assert outputs[0].score > outputs[1].score > outputs[2].score


def test_one_thread_reads_while_another_steps(batcher):
    handle = batcher.add_request(0, [5], GREEDY)
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(handle.read_all)
        finish(batcher)
        assert len(reading.result()[0].generated_ids) == 8


def test_stopping_cancelling_and_losing_a_handle(batcher):
    stopped, cancelled, dropped, lost = (batcher.add_request(index, [5], GREEDY) for index in range(4))
    batcher.step()
    stopped.stop()
    cancelled.cancel()
    dropped.drop()
    del lost
    batcher.step()
    assert not batcher.has_non_finished_requests() and batcher.get_metrics().cache_usage == 0
    assert [each.get_status() for each in (stopped, cancelled, dropped)] == [Status.STOP, Status.CANCEL, Status.STOP]
    for handle in (stopped, cancelled):
        assert not handle.can_read()
        with pytest.raises(RelumeError, match="stopped or cancelled"):
            handle.read_all()


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "lost"])
def test_the_end_of_a_pipeline_leaves_partial_output(tiny_llama, closed):
    pipeline = ContinuousBatchingPipeline(tiny_llama)
    handle = pipeline.add_request(0, [5], GREEDY)
    pipeline.step()
    pipeline.step()
    if closed:
        pipeline.close()
    else:
        del pipeline
    assert handle.get_status() == Status.DROPPED_BY_PIPELINE
    assert [(len(output.generated_ids), output.finish_reason) for output in handle.read_all()] == [(2, Reason.NONE)]


def test_a_request_that_cannot_fit_is_ignored_alone(tiny_llama):
    pipeline = ContinuousBatchingPipeline(tiny_llama, SchedulerConfig(num_kv_blocks=1))
    endless = GenerationConfig(max_new_tokens=99, ignore_eos=True)
    large, small = pipeline.generate([[5], [6]], [endless, GREEDY])
    assert (large.m_status, small.m_status) == (Status.IGNORED, Status.FINISHED)
    assert "num_kv_blocks" in large.reason and large.m_generation_ids[0]
    handle = pipeline.add_request(0, [5] * 40, GREEDY)
    finish(pipeline)
    assert (handle.get_status(), handle.read_all(), handle.get_reason()) == (Status.IGNORED, [], large.reason)
