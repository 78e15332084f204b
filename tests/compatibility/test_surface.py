"""A program that was written for any release still runs."""

from pathlib import Path

import pytest

import relume
from tests.compatibility.surface import breaks, from_text, surface, to_text

RELEASES = Path(__file__).parent / "releases"


@pytest.fixture(scope="module")
def today(tiny_llama):
    return from_text(to_text(surface(tiny_llama)))


def test_every_release_is_still_served(today):
    faults = {file.stem: breaks(from_text(file.read_text()), today) for file in RELEASES.glob("*.txt")}
    assert "0.1.0" in faults
    assert not any(faults.values()), "\n".join(f"{name}: {fault}" for name in faults for fault in faults[name])


BEFORE = "f\nf a:  position 1 | keyword | required\nf b:  position 2 | keyword | default 1\n"


@pytest.mark.parametrize(
    ("after", "faults"),
    [
        (BEFORE + "f c:  keyword | default 2\ng\ng a:  position 1 | required\n", []),
        (BEFORE.replace("required", "default 0"), []),
        (BEFORE.replace("f b", "f c"), ["f b is gone"]),
        (BEFORE.replace("position 2", "position 3"), ["f b has lost: position 2"]),
        (BEFORE.replace("default 1", "required"), ["f b has lost: default 1", "f b is now required"]),
        (BEFORE + "f c:  keyword | required\n", ["f c is now required"]),
    ],
)
def test_what_counts_as_a_break(after, faults):
    assert breaks(from_text(BEFORE), from_text(after)) == faults


def test_the_arguments_that_no_signature_names(tiny_llama):
    """They go through `*` and `**`, because openvino_genai has several overloads."""
    tokenizer, scheduler = relume.Tokenizer(tiny_llama), relume.SchedulerConfig(num_kv_blocks=8)
    config, chat = relume.GenerationConfig(max_new_tokens=1), relume.ChatHistory([{"role": "user", "content": "Hi"}])
    for first in ([], [tokenizer]):
        relume.LLMPipeline(tiny_llama, *first, "CPU", {"scheduler_config": scheduler}).close()
        with relume.ContinuousBatchingPipeline(tiny_llama, *first, scheduler, "CPU", {}, {}, {}) as pipeline:
            for inputs in ({"prompt": "Hi"}, {"prompts": ["Hi"]}, {"input_ids": [[5]]}, {"histories": [chat]}):
                [result] = pipeline.generate(**inputs, generation_config=[config], streamer=None, images=None)
                assert result.m_status == relume.GenerationStatus.FINISHED
