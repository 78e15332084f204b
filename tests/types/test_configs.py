import copy
import json
import math
import pickle

import numpy as np
import pydantic
import pytest

from relume import ConfigError, GenerationConfig, SchedulerConfig, StopCriteria, StructuredOutputConfig

BEAMS, SAMPLE = {"num_beams": 4}, {"do_sample": True}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_token": 3}, "did you mean 'max_new_tokens'"),
        ({"max_new_tokens": None}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": -1}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": True}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": 0}, "unless echo"),
        ({"rng_seed": 2**64}, "rng_seed"),
        ({"min_new_tokens": 10}, r"at most max_new_tokens \(9\)"),
        ({"do_sample": "false"}, "True or False"),
        ({"temperature": math.nan}, "finite"),
        ({"length_penalty": -math.inf}, "finite"),
        ({"repetition_penalty": 10**400}, "finite"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"presence_penalty": 2.1}, "from -2 to 2"),
        ({"stop_token_ids": [-1]}, "an id in stop_token_ids"),
        ({"stop_token_ids": 3}, "a set or a list"),
        ({"stop_strings": [""]}, "non-empty"),
        ({"logit_bias": {"5": 1}}, "an id in logit_bias"),
        ({"logit_bias": {5: math.inf}}, "finite"),
        ({"num_return_sequences": 2}, "without do_sample or num_beams"),
        ({"num_beams": 0}, "from 1 to 1024"),
        ({"no_repeat_ngram_size": 2}, "needs beam search"),
        ({**SAMPLE, "temperature": 0}, "temperature must be above 0"),
        ({**SAMPLE, "top_p": 0}, "top_p"),
        ({**SAMPLE, "min_p": 1}, "min_p"),
        ({**BEAMS, **SAMPLE}, "do_sample must be False with beam search"),
        ({**BEAMS, "frequency_penalty": 0.1}, "with beam search"),
        ({**BEAMS, "num_return_sequences": 5}, "at most num_beams"),
        ({**BEAMS, "num_beam_groups": 3}, "divisor"),
        ({**BEAMS, "num_beam_groups": 2}, "diversity_penalty must be non-zero"),
        ({**BEAMS, "diversity_penalty": 1}, "diversity_penalty must be 0"),
        ({**BEAMS, "num_assistant_tokens": 2}, "no beam search"),
        ({"num_assistant_tokens": 2, "assistant_confidence_threshold": 0.5}, "not both"),
        ({"max_ngram_size": 2}, "needs num_assistant_tokens"),
        ({"structured_output_config": StructuredOutputConfig()}, "exactly one"),
        ({"structured_output_config": {"regex": "a"}}, "must be a StructuredOutputConfig"),
        ({"adapters": object()}, "adapters must be an AdapterConfig"),
        ({"parsers": [object()]}, "parsers must hold instances of Parser"),
        ({"tree_depth": 2}, "tree_depth is not supported"),
        ({"pruning_ratio": 30}, "pruning_ratio is not supported"),
    ],
)
def test_a_bad_generation_config_is_refused_by_name(fields, message):
    with pytest.raises(ConfigError, match=message):
        GenerationConfig(**{"max_new_tokens": 9, **fields}).validate()


def test_something_must_end_a_generation():
    with pytest.raises(ConfigError, match="nothing ends"):
        GenerationConfig().validate()
    with pytest.raises(ConfigError, match="ignore_eos needs"):
        GenerationConfig(eos_token_id=2, ignore_eos=True).validate()


def test_values_are_stored_in_plain_types():
    config = GenerationConfig(top_k=np.int64(3), top_p=np.float32(0.5), echo=np.True_, stop_strings="END", parsers=[])
    config.stop_token_ids = np.array([4, 4, 5])
    expected = "GenerationConfig(stop_token_ids={4, 5}, stop_strings={'END'}, echo=True, top_p=0.5, top_k=3)"
    assert repr(config) == expected


def test_a_set_changed_in_place_is_checked_and_belongs_to_one_config():
    config = GenerationConfig.greedy()
    twin = copy.copy(config)
    config.stop_strings.add(5)
    assert twin.stop_strings == GenerationConfig().stop_strings == set()
    with pytest.raises(ConfigError, match="stop_strings"):
        config.validate()


@pytest.mark.parametrize("config", [GenerationConfig(), SchedulerConfig(), StructuredOutputConfig()])
def test_a_misspelt_attribute_raises(config):
    with pytest.raises(ConfigError, match=r"unknown .* 'max_num_seq'"):
        config.max_num_seq = 1


def test_presets_are_valid_and_survive_pickling():
    presets = [GenerationConfig.greedy(), GenerationConfig.multinomial(), GenerationConfig.beam_search()]
    for config in presets:
        config.validate()
        assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    modes = [(each.is_greedy_decoding(), each.is_multinomial(), each.is_beam_search()) for each in presets]
    assert modes == [(True, False, False), (False, True, False), (False, False, True)]


def test_a_file_from_transformers_is_read(tmp_path):
    values = {"eos_token_id": [7, 3], "early_stopping": "never", "top_k": None, "bos_token_id": 1, "temperature": 0.7}
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(values | {"no_repeat_ngram_size": 0, "rng_seed": 4}), encoding="utf-8-sig")
    expected = GenerationConfig(stop_token_ids=[3], eos_token_id=7, stop_criteria=StopCriteria.NEVER, temperature=0.7)
    assert GenerationConfig(path) == expected
    with pytest.raises(ConfigError, match="cannot read"):
        GenerationConfig(tmp_path / "absent.json")


def test_a_schema_may_be_text_a_dict_or_a_pydantic_model():
    class City(pydantic.BaseModel):
        name: str

    schema = City.model_json_schema()
    for given in (City, schema, json.dumps(schema)):
        assert json.loads(StructuredOutputConfig(json_schema=given).json_schema) == schema
    for bad in ("{", "[1]", 5, {"const": math.nan}):
        with pytest.raises(ConfigError, match="json_schema"):
            StructuredOutputConfig(json_schema=bad)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_size": 0}, "block_size must be from 1 to 1024"),
        ({"block_size": 1025}, "block_size must be from 1 to 1024"),
        ({"max_num_batched_tokens": 0}, "at least 1"),
        ({"dynamic_split_fuse": False, "max_num_seqs": 257}, "must not exceed"),
        ({"use_cache_eviction": True}, "use_cache_eviction is not supported"),
        ({"use_sparse_attention": True}, "use_sparse_attention is not supported"),
    ],
)
def test_a_bad_scheduler_config_is_refused_by_name(fields, message):
    with pytest.raises(ConfigError, match=message):
        SchedulerConfig(**fields).validate()


def test_a_subclass_keeps_the_fields():
    class Brief(GenerationConfig):
        def __init__(self):
            super().__init__(max_new_tokens=5)

    assert Brief().copy().changed_fields() == {"max_new_tokens": 5}
