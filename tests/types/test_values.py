from types import SimpleNamespace

import numpy as np
import pytest

import relume
from relume import ChatHistory, GenerationStatus, InputError, LoadReport, PerfMetrics, RawPerfMetrics
from relume.types.tensor import token_rows


def test_older_status_names_are_aliases():
    assert GenerationStatus.DROPPED_BY_PIPELINE is GenerationStatus.CANCEL is GenerationStatus(3)
    assert GenerationStatus.DROPPED_BY_HANDLE is GenerationStatus.STOP is GenerationStatus(4)


def test_results_print_as_their_text_or_with_scores():
    assert str(relume.DecodedResults(["a"], [0.0])) == "a"
    assert str(relume.DecodedResults(["a", "b"], [-0.5, -1.25])) == "-0.500000: a\n-1.250000: b"


def test_metrics_are_in_milliseconds_and_pool():
    first = PerfMetrics(RawPerfMetrics(m_durations=[10_000.0]), num_generated_tokens=2)
    pooled = first + PerfMetrics(RawPerfMetrics(m_durations=[30_000.0]), num_generated_tokens=3)
    assert (pooled.get_tpot(), pooled.get_throughput(), pooled.get_ttft()) == ((20, 10), (50, 25), (-1, -1))
    assert (pooled.get_num_generated_tokens(), first.get_tpot()) == (5, (10, 0))
    with pytest.raises(relume.RelumeError, match="load times"):
        first += PerfMetrics(load_report=LoadReport(total=1.0))


@pytest.mark.parametrize(
    "tokens",
    [
        [5, 6],
        [[5, 6]],
        np.array([5, 6], np.int32),
        relume.Tensor([[5, 6]]),
        SimpleNamespace(data=np.array([[5, 6]])),
        relume.TokenizedInputs([[0, 5, 6]], [[0, 1, 1]]),
    ],
)
def test_tokens_come_in_many_forms(tokens):
    assert token_rows(tokens) == [[5, 6]]


@pytest.mark.parametrize("tokens", [[1.5], [True], 5, np.zeros((1, 1, 1), int), [1, [2]], [2**70]])
def test_other_things_are_not_tokens(tokens):
    with pytest.raises(InputError):
        token_rows(tokens)


def test_a_history_holds_copies():
    message = {"role": "user", "content": "Hi"}
    history = ChatHistory([message])
    message["content"] = history.get_messages()[0]["content"] = "changed"
    assert history.pop() == {"role": "user", "content": "Hi"}
    assert not history
    for mistake in (history.pop, lambda: history.append("Hi")):
        with pytest.raises(InputError):
            mistake()


def test_a_status_prints_as_its_name():
    assert str(GenerationStatus.STOP) == f"{GenerationStatus.STOP}" == "GenerationStatus.STOP"


def test_a_speculating_models_steps_are_timed_from_the_second():
    metrics = relume.SDPerfMetrics(RawPerfMetrics(m_new_token_times=[100.0, 109.0, 111.0, 115.0]))
    assert (metrics.get_ttst(), metrics.get_latency()) == ((9, 0), (3, 1))
    assert relume.SDPerfMetrics().get_ttst() == relume.SDPerfMetrics().get_latency() == (-1, -1)


def test_the_classes_are_also_where_openvino_genai_keeps_them():
    assert relume.py_openvino_genai.GenerationHandle is relume.GenerationHandle

    from relume.py_openvino_genai import MeanStdPair

    assert MeanStdPair is relume.MeanStdPair
