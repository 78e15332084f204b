"""What comes back from the prompt cache gives the logits of a cold run, bit for bit, and only under the same key."""

import pytest

import relume
from relume import ConfigError, SchedulerConfig, draft_model
from relume.backends.cpu import _native, machine
from relume.engine.cache.disk import keys
from tests.support.accelerators import DEVICE
from tests.support.cases import build
from tests.support.draft_heads import head_costs, watching_guesses, with_right_head
from tests.support.prompt_cache import ask, ask_once, block_files, prompt_of, start, watching_logits
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm

pytestmark = pytest.mark.skipif(DEVICE != "CPU", reason="only the CPU back end is exact")

PROMPT = prompt_of(330)


def blocks_of(size):
    return {"scheduler_config": SchedulerConfig(block_size=size, enable_prefix_caching=True)}


@pytest.mark.parametrize(
    ("family", "properties"),
    [
        ("llama", {}),
        ("llama", blocks_of(20)),
        ("gemma2", {}),
        ("gemma2", {"kv_cache_type": "u8", "quantize": "q4_0"}),
        ("qwen3_5_text", {}),
        ("qwen3_5_text", blocks_of(64)),
        ("nemotron_h", {}),
        ("glm4_moe_lite", {}),
        ("qwen4_moe_text", {}),
    ],
)
def test_the_same_bits_after_a_restart(tmp_path, family, properties):
    model, cache = build(family).save(tmp_path / "model"), tmp_path / "cache"
    cold = ask_once(model, cache, PROMPT, **properties)
    assert cold.cached == 0
    assert ask_once(model, cache, PROMPT, **properties) == cold._replace(cached=320)

    edited = [*PROMPT[:290], *prompt_of(30, seed=1)]
    warm = ask_once(model, cache, edited, **properties)
    assert warm.logits == ask_once(model, cache, edited, prompt_cache=False, **properties).logits
    assert 256 <= warm.cached <= 290


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_a_chat_goes_on_after_its_answer(tmp_path, family):
    model, cache = build(family).save(tmp_path / "model"), tmp_path / "cache"
    turn = [*PROMPT, *ask_once(model, cache, PROMPT, {"max_new_tokens": 200}).tokens, 9, 10]
    assert ask_once(model, cache, turn) == ask_once(model, cache, turn, prompt_cache=False)._replace(cached=512)


@pytest.mark.parametrize("fields", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_requests_of_several_sequences(tmp_path, fields):
    model, cache = build("qwen3_5_text").save(tmp_path / "model"), tmp_path / "cache"
    cold = ask_once(model, cache, PROMPT, fields)
    assert ask_once(model, cache, PROMPT, fields) == cold._replace(cached=320)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_draft_head_guesses_the_same_bits(tmp_path, family):
    model, properties = with_right_head(family, tmp_path / "model")
    runs = []
    for _ in range(2):
        with head_costs(), watching_guesses() as guesses:
            outcome = ask_once(model, tmp_path / "cache", PROMPT, {"max_new_tokens": 12}, **properties)
        assert guesses
        runs.append((outcome.cached, outcome.logits, [guess.logits.tobytes() for guess in guesses]))
    assert runs[1] == (320, *runs[0][1:])


def test_nothing_is_kept_beyond_a_draft_models_context(tiny_llama, tmp_path):
    properties = {"draft_model": draft_model(tiny_llama, max_context=300)}
    cold = ask_once(tiny_llama, tmp_path, PROMPT, **properties)
    assert ask_once(tiny_llama, tmp_path, PROMPT, **properties) == cold._replace(cached=288)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_pictures(tmp_path, family):
    model = tiny_vlm(family).save(tmp_path / "model")

    def look(seed, **properties):
        properties = {"cache_dir": tmp_path / "cache", "prompt_cache": True, "threads": 1, **properties}
        with relume.VLMPipeline(model, **properties) as pipeline, watching_logits(rows := []):
            metrics = pipeline.generate("Hm? " * 120, images=[picture(seed=seed)], max_new_tokens=3).perf_metrics
        return metrics.get_num_cached_tokens(), rows

    (_, cold), (cached, warm) = look(1), look(1)
    assert cached >= 256 and warm == cold
    cached, other = look(2)
    assert cached <= 32 and other != cold and other == look(2, prompt_cache=False)[1]
    assert look(1, vision_encoder_properties={"quantize": "q8_0"})[0] <= 32


@pytest.mark.parametrize(
    "properties", [{"quantize": "q8_0"}, {"kv_cache_type": "u8"}, {"max_context": 1000}, blocks_of(16)], ids=str
)
def test_other_options_miss_and_keep_their_own(tiny_llama, tmp_path, properties):
    order = [{}, properties, {}, properties]
    assert [ask_once(tiny_llama, tmp_path, PROMPT, **each).cached for each in order] == [0, 0, 320, 320]


def test_other_weights_or_rope_miss(tmp_path):
    for model in (tiny_model(), tiny_model(seed=1), tiny_model(rope_theta=6000.0)):
        assert ask_once(model.save(tmp_path / "model"), tmp_path / "cache", PROMPT).cached == 0
    assert ask_once(tiny_model().save(tmp_path / "copy"), tmp_path / "cache", PROMPT, threads=2).cached == 320


@pytest.mark.parametrize("changed", ["instruction set", "kernels", "cpu", "code", "format"])
def test_other_arithmetic_misses(tiny_llama, tmp_path, monkeypatch, changed):
    ask_once(tiny_llama, tmp_path, PROMPT)
    if changed == "instruction set":
        if machine.choose_instruction_set() == "portable":
            pytest.skip("this CPU runs no other")
        monkeypatch.setenv("RELUME_ISA", "portable")
    elif changed == "kernels":
        monkeypatch.setattr(machine, "kernels_digest", lambda: "another build")
    elif changed == "cpu":
        monkeypatch.setattr(_native, "cpu_model", lambda: "another")
    elif changed == "code":
        monkeypatch.setattr(keys, "_MODEL_CODE", ("models/**/*.py",))
    else:
        monkeypatch.setattr("relume.loading.store.prompt_folder.FORMAT_VERSION", 0)
    assert ask_once(tiny_llama, tmp_path, PROMPT).cached == 0


def test_the_key_finds_the_code_that_it_names():
    digests = {keys._code_digest((pattern,)) for pattern in (*keys._MODEL_CODE, *keys._PICTURE_CODE)}
    assert keys._code_digest(()) not in digests


def test_a_salted_request_is_neither_written_nor_read_for(tiny_llama, tmp_path):
    salted = {"cache_salt": "once"}
    ask_once(tiny_llama, tmp_path, PROMPT, salted)
    assert not list(tmp_path.glob("relume-prompts-*"))
    ask_once(tiny_llama, tmp_path, PROMPT)
    assert ask_once(tiny_llama, tmp_path, PROMPT, salted).cached == 0


def test_echo_still_scores_every_token(tiny_llama, tmp_path):
    cold = ask_once(tiny_llama, tmp_path, PROMPT, {"echo": True})
    assert block_files(tmp_path) and ask_once(tiny_llama, tmp_path, PROMPT, {"echo": True}) == cold


def test_the_library_writes_only_long_prompts_and_only_if_asked(tiny_llama, tmp_path):
    with relume.LLMPipeline(tiny_llama, cache_dir=tmp_path) as pipeline:
        pipeline.generate("Hm? " * 120, max_new_tokens=1)
    ask(engine := start(tiny_llama, tmp_path), PROMPT[:255])
    engine.close()
    assert not list(tmp_path.glob("relume-prompts-*"))


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"cache_dir": None}, "give cache_dir too"),
        ({"scheduler_config": SchedulerConfig()}, "set enable_prefix_caching"),
        ({"device": "TORCH:CPU"}, 'needs the device "CPU"'),
        ({"prompt_cache": "yes"}, "must be True, False or"),
        ({"prompt_cache_limit": "much"}, "much"),
    ],
)
def test_what_it_lacks_is_named(tiny_llama, tmp_path, properties, message):
    with pytest.raises(ConfigError, match=message):
        relume.LLMPipeline(tiny_llama, **{"cache_dir": tmp_path, "prompt_cache": True, **properties})
