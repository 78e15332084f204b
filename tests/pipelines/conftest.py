import pytest

import relume


@pytest.fixture
def pipe(tiny_llama):
    with relume.LLMPipeline(tiny_llama, threads=1) as pipeline:
        pipeline.set_generation_config(relume.GenerationConfig(max_new_tokens=12, ignore_eos=True))
        yield pipeline
