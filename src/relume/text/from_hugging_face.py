"""Gather a tokenizer from the files of a Hugging Face model."""

from pathlib import PurePosixPath
from typing import Any

from relume.formats.files import quoted
from relume.sources.folder import NAMED_TEMPLATES
from relume.sources.source import Source
from relume.text.infill_tokens import find_infill_tokens
from relume.text.markers import always_control, answer_ends
from relume.text.older_files import build_definition
from relume.text.ordinary_text import looks_like_markup
from relume.text.settings import TokenizerSettings, added_token, token_text
from relume.types.errors import ModelError


def read_hugging_face_tokenizer(source: Source, config: dict[str, Any]) -> tuple[dict[str, Any], TokenizerSettings]:
    options = source.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in options:  # the older layout
        options |= source.read_json("special_tokens_map.json")
    if "tokenizer.json" in source.files:
        definition = source.read_json("tokenizer.json")
        definition.update(truncation=None, padding=None)
    else:
        definition = build_definition(source, options, config.get("model_type"))
    config = (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}
    byte_level, space_prefix = _spelling(definition.get("decoder"), source.name)

    vocabulary = definition["model"]["vocab"]
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {row[0]: at for at, row in enumerate(vocabulary)}
    added = {token["content"]: token for token in definition.get("added_tokens") or ()}
    for token_id, token in (options.get("added_tokens_decoder") or {}).items():
        if token["content"] not in added:
            added[token["content"]] = added_token(int(token_id), token["content"], special=False) | token
    ids |= {text: token["id"] for text, token in added.items()}
    named, by_id = _named_tokens(options), _tokens_named_by_id(options, config, ids)
    special_tokens = {role: text for role, text in (by_id | named).items() if text in ids}
    ends = answer_ends(added)
    # An id in config.json may be left over from another vocabulary, and then points at any word.
    meant = (text for text in by_id.values() if text in added or looks_like_markup(text))
    for text in (*named.values(), *meant, *_listed_tokens(options), *ends, *always_control(added)):
        if text in ids:
            added.setdefault(text, added_token(ids[text], text, special=True))["special"] = True
    for token in added.values():
        if token["special"]:
            token["normalized"] = False  # or normalising a message could turn its text into a control token
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])

    special_ids = {role: ids[text] for role, text in special_tokens.items()}
    declared = source.read_json("generation_config.json").get("eos_token_id")
    stop_ids = _token_ids(config.get("eos_token_id") if declared is None else declared)
    return definition, TokenizerSettings(
        vocab_size=max(ids.values()) + 1,
        byte_level=byte_level,
        space_prefix=space_prefix,
        continuation=definition["decoder"].get("prefix", ""),
        special_tokens=special_tokens,
        special_token_ids=special_ids,
        stop_token_ids=sorted({*stop_ids, *_token_ids(special_ids.get("eos_token")), *(ids[text] for text in ends)}),
        chat_templates=_chat_templates(source, options),
        padding_side="right" if options.get("padding_side") == "right" else "left",
        infill_token_ids=find_infill_tokens(ids, {}),
    )


def _spelling(decoder: dict[str, Any] | None, name: str) -> tuple[bool, bool]:
    """Whether tokens are in the byte alphabet, and whether decoding takes off a leading space."""
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])} if decoder else {}
    if steps.keys() == {"ByteLevel"}:
        return True, False
    if decoder and decoder["type"] == "WordPiece" and decoder["prefix"]:
        return False, True
    if "Metaspace" in steps and steps.keys() <= {"Metaspace", "ByteFallback", "Fuse"}:
        metaspace = steps["Metaspace"]
        return False, metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space", True)
    if "Replace" in steps and steps.keys() <= {"Replace", "ByteFallback", "Fuse", "Strip"}:
        return False, steps.get("Strip", {}).get("start", 0) > 0
    raise ModelError(
        f"the tokenizer of {name} has the decoder {quoted(' + '.join(steps) or None)}; "
        "Relume reads only byte-level, SentencePiece and WordPiece tokenizers"
    )


def _named_tokens(options: dict[str, Any]) -> dict[str, str]:
    """Special tokens by role. A model's own roles, such as `image_token`, may stand in an object of their own."""
    named = dict(options)
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(options.get(key), dict):
            named |= options[key]
    return {role: text for role, token in named.items() if role.endswith("_token") and (text := token_text(token))}


def _tokens_named_by_id(options: dict[str, Any], config: dict[str, Any], ids: dict[str, int]) -> dict[str, str]:
    """Some models, GPT-2 among them, name their BOS and EOS only in config.json."""
    unnamed = (role for role in ("bos_token", "eos_token") if role not in options)
    wanted = {role: found[0] for role in unnamed if (found := _token_ids(config.get(f"{role}_id")))}
    return {role: text for role, wanted_id in wanted.items() for text, token_id in ids.items() if token_id == wanted_id}


def _listed_tokens(options: dict[str, Any]) -> list[str]:
    lists = (options.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    return [text for tokens in lists if isinstance(tokens, list) for token in tokens if (text := token_text(token))]


def _token_ids(value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise ValueError(f"a token id in its configuration is {quoted(value)}")
    return [token_id for token_id in ids if token_id >= 0]


def _chat_templates(source: Source, options: dict[str, Any]) -> dict[str, str]:
    """Later files win."""
    templates: dict[str, str] = {}
    for file in (options, source.read_json("processor_config.json"), source.read_json("chat_template.json")):
        found = file.get("chat_template") or {}
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}
        templates |= found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(template, str) for template in templates.values()):
        raise ValueError("chat_template is not text")
    if "chat_template.jinja" in source.files:
        templates["default"] = source.read_text("chat_template.jinja")
    named = (role for role in source.files if role.startswith(NAMED_TEMPLATES))
    return templates | {PurePosixPath(role).stem: source.read_text(role) for role in named}
