"""Tiny random vision-language models, with the names and config spellings of published ones. No torch is needed.

model = tiny_vlm("qwen2_vl")
model.save(folder)                # a Hugging Face folder
model.save_gguf(folder)           # model.gguf and mmproj.gguf; the newer families' former has the picture tokens
"""

import json
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.support import tiny_gemma4_tower, tiny_qwen3_vl
from tests.support.tiny_models import TinyModel, tiny_model
from tests.support.tiny_tokenizer import EOS_ID, VOCAB_SIZE

GEMMA4S = ("gemma4", "gemma4_26b", "gemma4_unified")  # the first is as E2B is
QWEN4S = ("qwen4_moe", "qwen4", "qwen4_exp")  # only the first has a GGUF writer, and is in FAMILIES
FAMILIES = ("idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "llava", "gemma3")
FAMILIES += ("qwen3_vl", "qwen3_vl_moe", "qwen4_moe", *GEMMA4S)
WIDTH, INNER, LAYERS, HEADS, PATCH, TILE, TEXT_WIDTH = 32, 96, 4, 2, 4, 32, 64

_PLACES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# A placeholder first. Their ids follow the tiny tokenizer's.
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWENS = [family for family in (*FAMILIES, *QWEN4S) if family.startswith("qwen")]
TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", *_PLACES],
    **dict.fromkeys(_QWENS, _QWEN_TOKENS),
    "llava": ["<image>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    **{family: ["<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>"] for family in GEMMA4S},
}
_QWEN_TAG = "<|vision_start|><|image_pad|><|vision_end|>"
TAGS = {"idefics3": "<image>", "llava": "<image>", "gemma3": "<start_of_image>"}
TAGS |= dict.fromkeys(_QWENS, _QWEN_TAG) | dict.fromkeys(GEMMA4S, "<|image|>")


def chat_template(family):
    """LLaVA's, like the published one, reads only lists of parts."""
    text = "" if family == "llava" else "{% if m.content is string %}{{ m.content }}{% endif %}"
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + text + "{% for part in m.content %}"
        "{% if part.type == 'image' %}" + TAGS[family] + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def picture(width=50, height=30, seed=0):
    """Smooth colours with noise on top, so that both a wrong crop and a wrong filter show."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 200, (4, 4, 3), np.uint8)).resize((width, height), Image.BILINEAR)
    return np.asarray(smooth) + rng.integers(0, 56, (height, width, 3), np.uint8)


@dataclass
class TinyVLM:
    """Tests may change all of these before saving."""

    family: str
    text: TinyModel
    config: dict
    images: dict  # preprocessor_config.json
    tower: dict[str, np.ndarray]

    def save(self, folder):
        tensors = tiny_qwen3_vl.as_published(self.text) if self.family == "qwen3_vl_moe" else self.text.tensors
        decoder = {self._decoder_name(name): values for name, values in tensors.items()}
        folder = TinyModel(self.config, decoder | self.tower).save(folder)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(TOKENS[self.family])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(chat_template(self.family), encoding="utf-8")
        (folder / "preprocessor_config.json").write_text(json.dumps(self.images), encoding="utf-8")
        return folder

    def save_gguf(self, folder, matrix_type="F32", **options):
        from tests.support.tiny_mmproj import save_mmproj

        folder.mkdir(parents=True, exist_ok=True)
        model = self.decoder_as_gguf().save(folder / "model.gguf", matrix_type)
        return model, save_mmproj(self, folder / "mmproj.gguf", **options)

    def decoder_as_gguf(self):
        from tests.support.tiny_gguf import to_gguf

        text = to_gguf(self.text)
        if self.family.startswith("qwen2"):
            text.architecture = "qwen2vl"
            text.keys["rope.dimension_sections"] = [*self.config["rope_scaling"]["mrope_section"], 0]
        elif self.family.startswith("qwen3_vl"):
            tiny_qwen3_vl.amend_gguf(text, self.config)
        if self.family.startswith(("qwen3", "qwen4", "gemma4")):
            tokens = TOKENS[self.family]
            text.more_tokens = tokens + [f"[PAD{index}]" for index in range(len(tokens), 16)]
            text.chat_template = chat_template(self.family)
        return text

    def _decoder_name(self, name):
        if self.family == "idefics3":
            return name.replace("model.", "model.text_model.")
        if self.family.startswith(("qwen3", "qwen4", "gemma4")):
            return name.replace("model.", "model.language_model.", 1)
        return name if self.family.startswith("qwen") else "language_model." + name


def tiny_vlm(family="idefics3", seed=0):
    kind, changes = _DECODERS.get(family, (family + "_text", {}))
    text = tiny_model(kind, seed, vocab_size=VOCAB_SIZE + 16, **changes)
    config, images, shapes = _BUILDERS[family](family, text.config)
    rng = np.random.default_rng(seed + 100)
    tower = {name: _random(rng, name, shape) for name, shape in shapes.items()}
    config = {**config, "model_type": family.removesuffix("_26b"), "eos_token_id": EOS_ID}
    return TinyVLM(family, text, config, {**_COLOURS, **images}, tower)


# A model_type and changes to its config, where that is not the family's own text model as it is.
_DECODERS = {"idefics3": ("llama", {}), "llava": ("llama", {}), "qwen2_vl": ("qwen2", {}), "qwen2_5_vl": ("qwen2", {})}
_DECODERS |= tiny_qwen3_vl.DECODERS | tiny_gemma4_tower.DECODERS


_QWEN_NAMES = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
_QWEN_IDS = {name: VOCAB_SIZE + index for index, name in enumerate(_QWEN_NAMES)}
_COLOURS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
_VISION = {"hidden_size": WIDTH, "intermediate_size": INNER, "patch_size": PATCH}
_TILED = {**_VISION, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "image_size": TILE}


def _random(rng, name, shape):
    values = rng.standard_normal(shape, np.float32)
    if name.endswith(("_min", "_max")):  # about a tenth of the values lie beyond
        return np.array((1.5 + values * 0.2) * (-1 if name.endswith("_min") else 1), np.float32)
    if "q_norm" in name:  # stands in for the scale of scores that Gemma 4 does without
        return (values * 0.2 + 1) * 0.4
    if len(shape) == 1:
        return values * 0.2 + name.endswith((".weight", "std_scale"))
    return values if "position_embedding" in name or "pos_embed" in name else values / math.prod(shape[1:]) ** 0.5


def _modules(at, shapes, bias=True):
    """A weight for each, and a bias."""
    weights = {f"{at}{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{at}{name}.bias": shape[:1] for name, shape in shapes.items() if bias}


def _vit(at, class_token=False):
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,), "mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER)}
    shapes = _modules(at, {"embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH)}, bias=not class_token)
    shapes[at + "embeddings.position_embedding.weight"] = ((TILE // PATCH) ** 2 + class_token, WIDTH)
    for index in range(LAYERS):
        shapes |= _modules(f"{at}encoder.layers.{index}.", layer)
    return shapes | _modules(at, {"post_layernorm": (WIDTH,)})


def _idefics3(family, text):
    config = {"text_config": text, "vision_config": _TILED, "scale_factor": 2, "image_token_id": VOCAB_SIZE}
    shapes = _vit("model.vision_model.") | {"model.connector.modality_projection.proj.weight": (TEXT_WIDTH, 4 * WIDTH)}
    images = {"size": {"longest_edge": 3 * TILE}, "max_image_size": {"longest_edge": TILE}}
    return config | {"tie_word_embeddings": False, "pad_token_id": 0}, images, shapes


def _llava(family, text):
    config = {"text_config": text, "vision_config": {**_TILED, "model_type": "clip_vision_model"}}
    at = "vision_tower.vision_model."
    shapes = _vit(at, class_token=True) | _modules(at, {"pre_layrnorm": (WIDTH,)})
    shapes[at + "embeddings.class_embedding"] = (WIDTH,)
    shapes |= _modules("multi_modal_projector.", {"linear_1": (TEXT_WIDTH, WIDTH), "linear_2": (TEXT_WIDTH,) * 2})
    images = {"size": {"shortest_edge": TILE}, "crop_size": {"height": TILE, "width": TILE}}
    return config | {"image_token_index": VOCAB_SIZE, "tie_word_embeddings": False}, images, shapes


def _gemma3(family, text):
    config = {"text_config": text, "vision_config": {**_TILED, "vision_use_head": False}, "mm_tokens_per_image": 16}
    shapes = _vit("vision_tower.vision_model.") | {
        "multi_modal_projector.mm_soft_emb_norm.weight": (WIDTH,),
        "multi_modal_projector.mm_input_projection_weight": (WIDTH, TEXT_WIDTH),
    }
    return config | {"image_token_index": VOCAB_SIZE}, {"size": {"height": TILE, "width": TILE}}, shapes


def _qwen(family, text):
    layer, norms = {"attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH)}, {"norm1": (WIDTH,), "norm2": (WIDTH,)}
    vision, older = {"depth": LAYERS, "num_heads": HEADS, "patch_size": PATCH}, family == "qwen2_vl"
    if older:
        vision |= {"embed_dim": WIDTH, "hidden_size": TEXT_WIDTH, "mlp_ratio": INNER // WIDTH}
        layer |= {"mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER)}
    else:
        vision |= {**_VISION, "out_hidden_size": TEXT_WIDTH, "window_size": 16, "fullatt_block_indexes": [1, 3]}
        layer |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
    shapes = {"visual.patch_embed.proj.weight": (WIDTH, 3, 2, PATCH, PATCH)}
    for index in range(LAYERS):
        shapes |= _modules(f"visual.blocks.{index}.", layer) | _modules(f"visual.blocks.{index}.", norms, bias=older)
    shapes |= _modules("visual.merger.", {"ln_q": (WIDTH,)}, bias=older)
    shapes |= _modules("visual.merger.mlp.", {"0": (4 * WIDTH,) * 2, "2": (TEXT_WIDTH, 4 * WIDTH)})
    config = text | _QWEN_IDS | {"vision_config": vision, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    return config, {"min_pixels": 4 * 64, "max_pixels": 60 * 64, "patch_size": PATCH}, shapes


def _qwen3_5(family, text):
    vision = {**_VISION, "depth": LAYERS, "num_heads": HEADS, "out_hidden_size": TEXT_WIDTH}
    vision |= {"num_position_embeddings": (TILE // PATCH) ** 2, "deepstack_visual_indexes": []}
    config = {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}
    images = {"size": {"shortest_edge": 4 * 64, "longest_edge": 60 * 64}, "patch_size": PATCH}
    return config | _QWEN_IDS, images, qwen3_5_tower_shapes(vision)


def _qwen3_vl(family, text):
    config, images, shapes = _qwen3_5(family, tiny_qwen3_vl.text_config(family, text))
    config["vision_config"]["deepstack_visual_indexes"] = [0, 2]
    merger = {"norm": (4 * WIDTH,), "linear_fc1": (4 * WIDTH,) * 2, "linear_fc2": (TEXT_WIDTH, 4 * WIDTH)}
    for number in (0, 1):
        shapes |= _modules(f"model.visual.deepstack_merger_list.{number}.", merger)
    return config, images, shapes


def _gemma4(family, text):
    build = tiny_gemma4_tower.projection if family == "gemma4_unified" else tiny_gemma4_tower.tower
    config, shapes = build(family, {**_VISION, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}, TEXT_WIDTH)
    config |= {"text_config": text, "image_token_id": VOCAB_SIZE}
    images = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False, "max_soft_tokens": 70}
    return config, images | {"patch_size": PATCH, "pooling_kernel_size": 3}, shapes


def qwen3_5_tower_shapes(vision):
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    layer = {"norm1": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    layer |= {"norm2": (width,), "mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    shapes = _modules("model.visual.", {"patch_embed.proj": (width, 3, 2, patch, patch)})
    shapes["model.visual.pos_embed.weight"] = (vision["num_position_embeddings"], width)
    for index in range(vision["depth"]):
        shapes |= _modules(f"model.visual.blocks.{index}.", layer)
    merger = {"norm": (width,), "linear_fc1": (4 * width,) * 2, "linear_fc2": (vision["out_hidden_size"], 4 * width)}
    return shapes | _modules("model.visual.merger.", merger)


_BUILDERS = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3, "qwen2_vl": _qwen, "qwen2_5_vl": _qwen}
_BUILDERS |= {"qwen3_5": _qwen3_5, "qwen3_5_moe": _qwen3_5, "qwen3_vl": _qwen3_vl, "qwen3_vl_moe": _qwen3_vl}
_BUILDERS |= dict.fromkeys(GEMMA4S, _gemma4) | dict.fromkeys(QWEN4S, _qwen3_5)
