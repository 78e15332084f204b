"""The tokens with which a code model fills a gap in a file. Most files do not name them, so they are known by text."""

from collections.abc import Mapping

# Before the prefix, the suffix and the middle. A group counts only in a vocabulary that has all of it.
_GROUPS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    ("[PREFIX]", "[SUFFIX]"),  # Codestral, which reads the suffix first and goes on from the prefix
)
_OTHERS = {
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"),
    "file": ("<|file_sep|>", "<|file_separator|>", "<file_sep>"),
    "padding": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    "end": ("▁<EOT>", "<EOT>", "<|endoftext|>", "<|end_of_text|>"),
}
MAIN_ROLES = ("prefix", "suffix", "middle")


def find_infill_tokens(ids: Mapping[str, int], named: Mapping[str, int]) -> dict[str, int]:
    """By role; empty for a model that cannot fill a gap. `named` has those that the model's file gives by id."""
    group = next((group for group in _GROUPS if all(text in ids for text in group)), ())
    # The spelling comes first: converters have written one family's ids into the files of another.
    main = {role: ids[text] for role, text in zip(MAIN_ROLES, group, strict=False)}
    if not main and not named.keys() >= set(MAIN_ROLES):
        return {}
    others = {role: ids[text] for role, texts in _OTHERS.items() for text in reversed(texts) if text in ids}
    return others | {role: token for role, token in named.items() if not (main and role in MAIN_ROLES)} | main
