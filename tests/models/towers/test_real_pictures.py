from pathlib import Path

import numpy as np
import pytest

from relume import ChatHistory
from tests.support.vlm_reference import Reference, ask, embeddings, load_core, question, reply

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.hub
def test_smolvlm_answers_about_photographs_as_in_transformers():
    """One tile a picture keeps this short; the tiling itself is checked through the prompt's ids."""
    from huggingface_hub import snapshot_download
    from skimage import data

    folder = Path(snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    reference, core = Reference(folder, "sdpa", size={"longest_edge": 512}), load_core(NAME, max_image_tokens=64)
    chat = []
    for text, photograph in [("What animal is this?", data.chelsea()), ("And what is this?", data.coffee())]:
        chat.append(question(text, photograph))
        inputs = reference.inputs(chat)
        expected = reference.model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
        prompt, request = ask(core, chat, max_new_tokens=12, ignore_eos=False)
        assert prompt.tokens + request.results()[0].generated_ids == expected
        assert request.stats.encoded_tiles == 1
        if len(chat) == 1:
            theirs = reference.model.model.get_image_features(inputs["pixel_values"]).pooler_output[0].numpy()
            ours = embeddings(prompt)
            cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
            assert cosines.min() > 0.999
        chat.append(reply(request.results()[0].text.strip()))

    reference.images.size.longest_edge = 2048
    prompt = load_core(NAME).encode(ChatHistory(chat[:3]), templated=True)
    assert prompt.tile_counts == [13, 13]
    assert prompt.tokens == reference.inputs(chat[:3])["input_ids"][0].tolist()
