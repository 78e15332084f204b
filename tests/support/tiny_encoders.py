"""Tiny random embedders and rerankers. transformers makes and runs them, and `gguf` names their tensors."""

import json
import string
from functools import cache

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.support import tiny_tokenizer

WIDTH, CONTEXT = 64, 400
_SIZES = {
    "vocab_size": tiny_tokenizer.VOCAB_SIZE + 2,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
# Each with its GGUF architecture, and what its config adds.
FAMILIES = {
    "bert": ("bert", {}),
    "xlm-roberta": ("bert", {"type_vocab_size": 1, "max_position_embeddings": CONTEXT + 2}),
    "mpnet": (None, {"max_position_embeddings": CONTEXT + 2}),
    "nomic_bert": ("nomic-bert", {}),
    "modernbert": (
        "modern-bert",
        {
            "local_attention": 12,
            "num_hidden_layers": 4,
            "cls_token_id": 2,
            "sep_token_id": 3,
            "classifier_pooling": "mean",
        },
    ),
    "gemma3_text": (
        "gemma-embedding",
        _GROUPED
        | {
            "use_bidirectional_attention": True,
            "sliding_window": 12,
            "query_pre_attn_scalar": 32,
            "num_hidden_layers": 6,
        },
    ),
    "qwen3": ("qwen3", _GROUPED),
}
_SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
_PIECES = [*_SPECIAL, *string.ascii_lowercase, *string.punctuation, *(f"##{each}" for each in string.ascii_lowercase)]


@cache
def tokenizer_of(family):
    """A token a letter, or for Qwen3 the tiny decoders' tokenizer with "no" and "yes"."""
    if family == "qwen3":
        tokenizer = tokenizers.Tokenizer.from_str(tiny_tokenizer.tokenizer_json())
        tokenizer.add_tokens(["no", "yes"])
        return tokenizer
    ids = {piece: index for index, piece in enumerate(_PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    return tokenizer


@cache
def tiny_encoder(family, labels=0):
    """With `labels` it is a classifier, or for Qwen3 a whole language model."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family][1], num_labels=labels or 2)
    classifier = (
        transformers.AutoModelForCausalLM if family == "qwen3" else transformers.AutoModelForSequenceClassification
    )
    model = (classifier if labels else transformers.AutoModel).from_config(config, attn_implementation="eager")
    draw = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():  # transformers starts norms at 1 and biases at 0, which hides faults
        noise = torch.randn(weight.shape, generator=draw)
        if weight.dim() == 1:
            weight.data += 0.2 * noise
        else:
            weight.data = noise * (1 if "relative" in name else weight.shape[1] ** -0.5)
    return model.eval()


def run(model, *texts):
    """transformers' output for one text or one pair."""
    family = model.config.model_type
    encoding = tokenizer_of(family).encode(*texts)
    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if family in ("bert", "nomic_bert") else {}
    with torch.no_grad():
        return model(torch.tensor([encoding.ids]), **types)[0][0].numpy()


def save_folder(model, folder, modules=(), **files):
    """A module is a class of sentence-transformers, its config and any tensors. `files` are more JSON files."""
    model.save_pretrained(folder)
    tokenizer_of(model.config.model_type).save(str(folder / "tokenizer.json"))
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *tensors) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (own := folder / listed[-1]["path"]).mkdir()
        (own / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors[0], own / "model.safetensors")
    for name, content in (files | ({"modules": listed} if modules else {})).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def save_gguf(folder, path, pooling=None, more_tensors=None):
    """What llama.cpp's converter makes of a folder."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family, tensors = config.model_type, load_file(folder / "model.safetensors")
    architecture = FAMILIES[family][0]
    writer = gguf.GGUFWriter(path, architecture)
    _add_keys(writer, config)
    if pooling:
        writer.add_pooling_type(pooling)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    if family == "qwen3" and "lm_head.weight" in tensors:
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_tensor("cls.output.weight", tensors["lm_head.weight"][[-1, -2]])
    for name, values in tensors.items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        name = name.removeprefix("model.") if family == "modernbert" else name
        name = name.replace("classifier.", "classifier.out_proj.") if name.count(".") == 1 else name
        if family == "xlm-roberta" and "position_embeddings" in name:
            values = values[2:]
        if family == "gemma3_text" and name.endswith("norm.weight"):
            values = values + 1
        if not name.startswith("pooler."):
            suffixes = (".weight", ".bias")
            known = names.get_name(name, suffixes) or names.get_name("model." + name, suffixes)
            writer.add_tensor(known, values[0] if values.shape[0] == 1 and values.ndim == 2 else values)
    for name, values in (more_tensors or {}).items():
        writer.add_tensor(name, values)
        writer.add_dense_features_dims(name.removesuffix(".weight"), *values.shape[::-1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_keys(writer, config):
    family = config.model_type
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    if family in ("qwen3", "gemma3_text"):
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(getattr(config, "norm_eps", None) or config.layer_norm_eps)
    if rope := getattr(config, "rope_parameters", None):
        writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
        if "sliding_attention" in rope:
            writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
            writer.add_sliding_window(12)
    if family == "modernbert":
        writer.add_sliding_window_pattern(3)
    if family == "qwen3":
        tiny_tokenizer.add_gguf_tokenizer(writer, ["no", "yes"])
        return
    writer.add_causal_attention(False)
    pieces = [each if each in _SPECIAL else each[2:] if each.startswith("##") else "▁" + each for each in _PIECES]
    unused = [f"[PAD{index}]" for index in range(len(pieces), config.vocab_size)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(pieces + unused)
    writer.add_token_types([3] * 4 + [1] * (len(pieces) - 4) + [5] * len(unused))
    writer.add_token_type_count(getattr(config, "type_vocab_size", 1))
    for add, token in (
        (writer.add_unk_token_id, 0),
        (writer.add_pad_token_id, 1),
        (writer.add_bos_token_id, 2),
        (writer.add_sep_token_id, 3),
    ):
        add(token)


def unit(vector):
    return vector / np.linalg.norm(vector)
