import enum
import gc
import json
import shutil
import weakref

import pytest

import relume
from relume import ConfigError, ContinuousBatchingPipeline, GenerationConfig, LLMPipeline, SchedulerConfig
from relume.runtime import core
from relume.runtime.properties import Properties, read_properties


def test_every_form_gives_the_same_answer(tiny_llama, tiny_llama_gguf, tmp_path):
    tokenizer, config = relume.Tokenizer(tiny_llama), GenerationConfig(max_new_tokens=6)
    expected = LLMPipeline(tiny_llama).generate("Hello", config)
    for pipe in (
        LLMPipeline(str(tiny_llama), "CPU", {"INFERENCE_NUM_THREADS": "1"}, ATTENTION_BACKEND="PA"),
        LLMPipeline(models_path=tiny_llama, device="CPU", config={"CACHE_DIR": str(tmp_path)}),
        LLMPipeline(tiny_llama, tokenizer, "CPU", scheduler_config=SchedulerConfig(block_size=5)),
        LLMPipeline(tiny_llama_gguf.read_bytes(), tokenizer=tokenizer, graph_cache_capacity=0),
    ):
        assert pipe("Hello", config) == expected
    for pipe in (
        ContinuousBatchingPipeline(tiny_llama),
        ContinuousBatchingPipeline(tiny_llama, SchedulerConfig(), "CPU", {"threads": 1}, {}, {}),
        ContinuousBatchingPipeline(tiny_llama, tokenizer, SchedulerConfig(), "CPU", threads=1),
    ):
        assert pipe.generate("Hello", config)[0].m_generation_ids == [expected]


def test_hints_are_taken_wherever_properties_go_and_set_nothing(tiny_llama):
    mode = enum.Enum("PerformanceMode", ["LATENCY"]).LATENCY
    wrapped = type("OVAny", (), {"value": mode})()  # as `openvino.properties.hint.performance_mode(mode)` gives it
    hints = {"NUM_STREAMS": "1", "ENABLE_MMAP": False, "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}
    hints |= {"INFERENCE_PRECISION_HINT": "dynamic", "EXECUTION_MODE_HINT": "PERFORMANCE", "ATTENTION_BACKEND": "SDPA"}
    for value in ("THROUGHPUT", mode, wrapped):
        given = hints | {"PERFORMANCE_HINT": value}
        nested = {"config": given, "tokenizer_properties": given, "DEVICE_PROPERTIES": {"CPU": given, "GPU": given}}
        assert read_properties((), (), given | nested | {"vision_encoder_properties": given}) == Properties()
        assert relume.draft_model("small.gguf", **given).options == {}
    assert relume.Tokenizer(tiny_llama, given).vocab_size == relume.Tokenizer(tiny_llama).vocab_size


def test_the_cache_folder_has_two_names(tiny_llama, tmp_path):
    pipes = [LLMPipeline(tiny_llama, **names) for names in ({}, {"cache_dir": tmp_path}, {"CACHE_DIR": str(tmp_path)})]
    assert [pipe.get_metrics().load_report.cache for pipe in pipes] == ["off", "miss", "hit"]


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"cachedir": "x"}, "did you mean 'cache_dir'"),
        ({"config": {"PERFORMANCE_HINT": "FAST"}}, "PERFORMANCE_HINT must be LATENCY or"),
        ({"PERFORMANCE_HINTS": "LATENCY"}, "did you mean 'PERFORMANCE_HINT'"),
        ({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}, "DYNAMIC_QUANTIZATION_GROUP_SIZE cannot be 0"),
        ({"EXECUTION_MODE_HINT": "ACCURACY"}, "EXECUTION_MODE_HINT cannot be 'ACCURACY'"),
        ({"KEY_CACHE_PRECISION": "u8"}, "KEY_CACHE_PRECISION is not supported"),
        ({"CACHE_ENCRYPTION_CALLBACKS": [bytes, bytes]}, "not encrypted"),
        ({"device": "NPU", "MAX_PROMPT_LEN": 1024}, "'MAX_PROMPT_LEN' is for Intel's"),
        ({"cache_dir": "x", "CACHE_DIR": "y"}, "given twice"),
        ({"ATTENTION_BACKEND": "FLASH"}, "must be PA or SDPA"),
        ({"enable_save_ov_model": True}, "enable_save_ov_model"),
        ({"adapters": []}, "adapters must be an AdapterConfig"),
        ({"draft_model": "small.gguf"}, r"draft_model\(...\)"),
        ({"draft_model": relume.draft_model("small.gguf"), "prompt_lookup": True}, "not both"),
        ({"prompt_lookup": "no"}, "True or False"),
        ({"scheduler_config": SchedulerConfig(block_size=0)}, "block_size"),
        ({"graph_cache_capacity": -1}, "graph_cache_capacity"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_bad_property_is_refused_before_the_model_is_looked_for(properties, message):
    with pytest.raises(ConfigError, match=message):
        LLMPipeline("absent.gguf", **properties)


def test_a_config_replaces_the_models_defaults_and_keywords_lie_on_top(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "eos_token_id": [2, 7]}))
    pipe, greedy = LLMPipeline(folder), LLMPipeline(tiny_llama)
    stops = pipe.get_generation_config().stop_token_ids
    assert stops >= {2, 7}
    expected = greedy("Hi", max_new_tokens=20, stop_token_ids=stops)
    assert pipe("Hi", GenerationConfig(max_new_tokens=20)) == expected != pipe("Hi", max_new_tokens=20)

    pipe.get_generation_config().stop_token_ids.clear()
    pipe.set_generation_config(GenerationConfig(max_new_tokens=3))
    assert pipe.get_generation_config() == GenerationConfig(max_new_tokens=3, stop_token_ids=stops, eos_token_id=2)


def test_closing_frees_the_model(tiny_llama, monkeypatch):
    decoders = []

    def watching(load):
        def load_and_watch(*arguments):
            model = load(*arguments)
            decoders.append(weakref.ref(model.decoder))
            return model

        return load_and_watch

    for name in ("load_model", "load_draft"):
        monkeypatch.setattr(core, name, watching(getattr(core, name)))
    with LLMPipeline(tiny_llama, draft_model=relume.draft_model(tiny_llama)) as pipe:
        pipe("Hello", max_new_tokens=3)
        assert all(decoder() for decoder in decoders)
    gc.collect()
    assert [decoder() for decoder in decoders] == [None, None]
    with pytest.raises(relume.RelumeError, match="closed"):
        pipe("Hello", max_new_tokens=3)
