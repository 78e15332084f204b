"""What transformers makes of a chat with pictures, and what Relume does."""

import json
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
from PIL import Image

from relume.runtime.core import Core
from relume.runtime.properties import read_properties
from relume.types.chat_history import ChatHistory
from tests.support.logits import DEVICE


def question(text, *pictures):
    parts = [{"type": "image", "image": each} for each in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def reply(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def load_core(model, *arguments, **properties):
    return Core.load(model, read_properties((), arguments, {"device": DEVICE, "threads": 1, **properties}))


def start(core, messages, **fields):
    """The prompt, and its request."""
    prompt = core.encode(ChatHistory(messages), templated=True)
    config = core.config_for(None, {"max_new_tokens": 6, "ignore_eos": True, **fields})
    return prompt, core.submit(prompt, config)


def ask(core, messages, **fields):
    prompt, request = start(core, messages, **fields)
    while not request.done:
        core.engine.step()
    return prompt, request


def embeddings(prompt):
    return np.concatenate([tile.rows for tile in prompt.pictures.tiles])


class Reference:
    """The float32 model with its Pillow image processor, which needs no torchvision."""

    def __init__(self, folder, attention="eager", **image_settings):
        import torch
        import transformers

        self.model, info = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation=attention, output_loading_info=True
        )
        assert not info["missing_keys"]
        self.model.requires_grad_(False)
        self.family, self.tokenizer = self.model.config.model_type, transformers.AutoTokenizer.from_pretrained(folder)
        names = {"idefics3": "Idefics3", "llava": "CLIP", "gemma3": "Gemma3"}
        name = "Gemma4" if self.family.startswith("gemma4") else names.get(self.family, "Qwen2VL")
        settings = json.loads((folder / "preprocessor_config.json").read_bytes()) | image_settings
        if self.family == "gemma4_unified":  # its own needs torchvision, and joins each square of patches into one
            settings |= {"patch_size": settings["patch_size"] * 3, "pooling_kernel_size": 1}
        self.images = getattr(transformers, name + "ImageProcessorPil")(**settings)

    def inputs(self, messages):
        messages = deepcopy(messages)
        parts = [part for message in messages for part in message["content"] if part["type"] == "image"]
        pictures = [Image.fromarray(part.pop("image")) for part in parts]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return dict(self._process(text, pictures))

    def _process(self, text, pictures):
        import transformers

        config, vision = self.model.config, self.model.config.vision_config
        if self.family == "idefics3":
            tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
            processor = transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=tokens)
        elif self.family == "llava":
            counting = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
            processor = transformers.LlavaProcessor(self.images, self.tokenizer, vision.patch_size, **counting)
        elif self.family == "gemma3":
            names = {
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
                "image_token": "<image_soft_token>",
            }
            tokenizer = transformers.AutoTokenizer.from_pretrained(config.name_or_path, extra_special_tokens=names)
            processor = transformers.Gemma3Processor(self.images, tokenizer, None, config.mm_tokens_per_image)
        elif self.family.startswith("gemma4"):  # as Qwen's below, but that spells a picture out
            inputs, tag = self.images(pictures, return_tensors="pt"), "<|image|>"
            marks = SimpleNamespace(boi_token="<|image>", image_token=tag, eoi_token="<image|>")
            spell, (first, *rest) = transformers.Gemma4Processor.replace_image_token, text.split(tag)
            text = first + "".join(spell(marks, inputs, index) + piece for index, piece in enumerate(rest))
            return {**inputs, **self.tokenizer(text, return_tensors="pt")}
        else:  # Qwen's processor cannot be built without its video half, which needs torchvision
            inputs, pad = self.images(pictures, return_tensors="pt"), "<|image_pad|>"
            first, *rest = text.split(pad)
            counts = inputs["image_grid_thw"].prod(1) // vision.spatial_merge_size**2
            text = first + "".join(pad * int(count) + piece for count, piece in zip(counts, rest, strict=True))
            return {**inputs, **self.tokenizer(text, return_tensors="pt")}
        return processor(text=text, images=[pictures], return_tensors="pt")

    def embeddings(self, inputs):
        """Of Qwen3-VL's and Gemma 4's pictures, with the former's DeepStack features beside them."""
        import torch

        layout = inputs.get("image_grid_thw", inputs.get("image_position_ids"))
        output = self.model.model.get_image_features(inputs["pixel_values"], layout, return_dict=True)
        parts = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return torch.cat(
            [torch.cat(list(part)) if isinstance(part, tuple | list) else part for part in parts], 1
        ).numpy()

    def log_probs(self, inputs, answer):
        """Those from which each token of `answer` is chosen."""
        import torch

        ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], 1)
        given = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
        if self.family.startswith(("gemma", "qwen")):
            kinds = "token_type_ids" if self.family == "gemma3" else "mm_token_type_ids"
            given[kinds] = (ids == self.model.config.image_token_id).long()
        if self.family == "gemma4_unified":  # its `forward` alone would let pictures see ahead in full layers too
            given["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, self.model.get_input_embeddings()(ids), None, None, None, given[kinds]
            )
        return self.model(ids, **given, use_cache=False).logits[0, -len(answer) :].log_softmax(-1).numpy()
