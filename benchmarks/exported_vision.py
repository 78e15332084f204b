"""How close Relume's logits are to OpenVINO's own on exported vision-language models.

    optimum-cli export openvino -m HuggingFaceTB/SmolVLM-256M-Instruct --weight-format int8 smolvlm-int8
    python benchmarks/exported_vision.py answer EXPORT ...   # needs optimum-intel, which may have its own environment
    python benchmarks/exported_vision.py check EXPORT ...    # needs only Relume

`answer` has OpenVINO describe a drawing in float32, with transformers' processor, and leaves the logits in the export.
`check` gives Relume the same drawing and question, and leads it through the same answer.
"""

import argparse
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["CI"] = "true"  # otherwise importing OpenVINO may report its use to Intel

REFERENCE = "openvino_picture_logits.npz"
QUESTION = "Describe this picture in detail."
TOKENS = 100
MOST_DIVERGENCE = 0.02


def drawing() -> Image.Image:
    """Wide, so that it makes few tiles."""
    image = Image.new("RGB", (1200, 300), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 230, 1200, 300), "green")
    draw.ellipse((60, 30, 180, 150), "yellow")
    draw.rectangle((900, 130, 1080, 250), "brown")
    draw.polygon([(880, 130), (990, 40), (1100, 130)], "red")
    draw.text((300, 80), "Good morning", "black", font_size=80)
    return image


def answer(exports: list[Path]) -> None:
    import torch
    from optimum.intel import OVModelForVisualCausalLM
    from transformers import AutoProcessor

    from tests.support.logits_of_openvino import IN_FLOAT32

    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    for export in exports:
        processor = AutoProcessor.from_pretrained(export, use_fast=False)
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[drawing()], return_tensors="pt")
        model = OVModelForVisualCausalLM.from_pretrained(export, ov_config=IN_FLOAT32 | {"CACHE_DIR": ""})
        length = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        # With transformers 4.55 or later, optimum-intel 2.4 gives SmolVLM's graph the rows and columns 0, 0, 1, 2...
        # of a tile. The model was trained with 0, 1, 2, 3..., which transformers 5 gives too.
        with mock.patch("torch.bucketize", lambda places, *_, **__: torch.arange(len(places))):
            result = model.generate(**inputs, **length, **outputs, do_sample=False)
        logits = np.concatenate([row.numpy() for row in result.logits])
        np.savez(export / REFERENCE, tokens=result.sequences[0].numpy(), logits=logits)


def relume_logits(export: Path, tokens: list[int]) -> np.ndarray:
    from relume.sampling.sampler import Sampler
    from tests.support.vlm_reference import ask, load_core, question

    rows, choose = [], Sampler.choose

    def choose_as_openvino(sampler: Sampler, row: np.ndarray) -> int:
        rows.append(row.copy())
        row[tokens[len(rows) - 1 - TOKENS]] = 1e4
        return choose(sampler, row)

    with mock.patch.object(Sampler, "choose", choose_as_openvino):
        chat = [question(QUESTION, np.asarray(drawing()))]
        prompt, request = ask(load_core(export), chat, max_new_tokens=TOKENS, do_sample=False)
    assert len(prompt.tokens) == len(tokens) - TOKENS, "the prompts differ"
    assert request.results()[0].generated_ids == tokens[-TOKENS:]
    return np.array(rows)


def check(exports: list[Path]) -> None:
    from accuracy import divergence

    worst = 0.0
    for export in exports:
        tokens, truth = np.load(export / REFERENCE).values()
        logits = relume_logits(export, tokens.tolist())
        worst = max(worst, own := divergence(truth, logits))
        print(f"{export.name}: KL {own:.2g}, top equal {(logits.argmax(1) == truth.argmax(1)).mean():.0%}", flush=True)
    sys.exit(0 if worst < MOST_DIVERGENCE else "Some exports differ too much.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["answer", "check"])
    parser.add_argument("exports", type=Path, nargs="+")
    arguments = parser.parse_args()
    {"answer": answer, "check": check}[arguments.step](arguments.exports)
