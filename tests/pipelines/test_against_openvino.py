"""One program, run with openvino_genai and with Relume in its place."""

import pytest

import relume
from relume.sources.resolve import resolve

pytestmark = pytest.mark.peer


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "true")  # otherwise importing OpenVINO may report its use to Intel


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An F16 GGUF of SmolLM2-135M-Instruct: random weights would leave near ties for rounding to decide."""
    from benchmarks.models import convert_llama

    source = resolve("HuggingFaceTB/SmolLM2-135M-Instruct").files["config.json"].parent
    path = tmp_path_factory.mktemp("models") / "smol135M-f16.gguf"
    convert_llama(source, path)
    return str(path)


class Tokens:
    """What a token streamer needs, for either package's base class."""

    def write(self, token):
        self.tokens += token
        return self.running

    def end(self):
        pass


def program(api, model, **properties):
    import openvino

    pipe = api.LLMPipeline(model, "CPU", INFERENCE_NUM_THREADS=1, **properties)
    tokenizer, config = pipe.get_tokenizer(), pipe.get_generation_config()
    config.max_new_tokens = 12
    question, pieces = "What is the capital of France?", []
    exact = {"text": pipe.generate(question, config, pieces.append), "streamed": "".join(pieces)}
    exact["stop"] = pipe.generate(question, config, stop_strings={" is"})

    streamer = type("Streamer", (Tokens, api.StreamerBase), {"running": api.StreamingStatus.RUNNING})()
    streamer.tokens = []
    ids = tokenizer.encode("One, two, three,").input_ids
    encoded = pipe.generate(openvino.Tensor(ids.data.copy()), config, streamer)
    exact["tokens"] = (encoded.tokens, streamer.tokens, encoded.scores, [int(each) for each in encoded.finish_reasons])

    history = api.ChatHistory([{"role": "user", "content": question}])
    result = pipe.generate(history, config)
    metrics = result.perf_metrics
    exact["history"] = (str(result), metrics.get_num_input_tokens(), metrics.get_num_generated_tokens())
    exact["samples"] = (len(metrics.raw_metrics.m_durations), list(metrics.raw_metrics.m_batch_sizes))
    tags = api.StructuredOutputConfig
    city = tags.Tag("<city>", tags.ConstString("Rome") | tags.ConstString("Paris"), "</city>")
    form = tags(structural_tags_config=city + tags.Regex(" is [a-z]{3}"))
    parser = api.ReasoningParser(True, False, "<city>", "</city>")
    exact["parsed"] = pipe.generate(history, max_new_tokens=30, structured_output_config=form, parsers=[parser]).parsed
    pipe.start_chat("Answer briefly.")
    exact["chat"] = [pipe.generate(turn, config) for turn in (question, "And of Italy?")]
    pipe.finish_chat()
    beams = pipe.generate(question, max_new_tokens=8, num_beams=3, num_return_sequences=2)
    exact["beams"], close = beams.texts, list(beams.scores)
    del pipe

    batcher = api.ContinuousBatchingPipeline(
        model, api.SchedulerConfig(), "CPU", {"INFERENCE_NUM_THREADS": 1, **properties}
    )
    results = batcher.generate([question, "Name a colour."], [config, config])
    exact["batch"] = [(each.m_request_id, each.m_generation_ids, int(each.m_status)) for each in results]
    config.logprobs, config.echo = 1, True
    handle = batcher.add_request(7, "One, two, three,", config)
    while batcher.has_non_finished_requests():
        batcher.step()
    (output,) = handle.read_all()
    exact["handle"] = (output.generated_ids, int(output.finish_reason), int(handle.get_status()))
    return exact, [*close, output.score, *output.generated_log_probs]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_same_program_gives_the_same_results(model):
    import openvino_genai

    exact, close = program(relume, model)
    # Where the CPU has BF16, OpenVINO would use it, and be up to 0.4 off transformers' log probabilities.
    expected_exact, expected_close = program(openvino_genai, model, INFERENCE_PRECISION_HINT="f32")
    assert exact == expected_exact
    assert close == pytest.approx(expected_close, abs=0.05)


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize("name", ["GenerationConfig", "SchedulerConfig"])
def test_configs_have_the_same_fields_and_defaults(name):
    import openvino_genai

    theirs, ours = getattr(openvino_genai, name)(), getattr(relume, name)()
    assert public(theirs) <= public(ours)
    values = {field: getattr(theirs, field) for field in public(theirs)}
    plain = {field: value for field, value in values.items() if isinstance(value, int | float | set)}
    assert {field: getattr(ours, field) for field in plain} == plain


@pytest.mark.parametrize(
    "name", ["LLMPipeline", "ContinuousBatchingPipeline", "ChatHistory", "TextStreamer", "GenerationStatus"]
)
def test_classes_have_the_same_methods(name):
    import openvino_genai

    assert public(getattr(openvino_genai, name)) - {"name", "value"} <= public(getattr(relume, name))
