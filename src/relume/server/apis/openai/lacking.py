"""Fields of OpenAI and of other servers that would change an answer, and that Relume lacks.

Clients send many of them switched off, so each has the values at which it asks for nothing.
"""

from typing import Any

Lacking = dict[str, tuple[Any, ...]]


def _off_at(values: tuple[Any, ...], names: str) -> Lacking:
    return dict.fromkeys(names.split(), values)


# 0 equals 0.0 and false, and 1 equals 1.0 and true.
_SAMPLERS = (
    _off_at((0,), "mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range dynamic_temperature top_a")
    | _off_at((0,), "epsilon_cutoff eta_cutoff smoothing_factor penalty_alpha no_repeat_ngram_size use_beam_search")
    | _off_at((1,), "typical_p typical tfs_z tfs num_beams length_penalty guidance_scale rep_pen")
    | _off_at((0, 1), "min_keep")
    | _off_at((0, -1), "top_n_sigma")
    | _off_at((-1,), "adaptive_target")
    | _off_at((), "samplers do_sample random_seed")
)
_CONSTRAINTS = (
    _off_at(("", [], {}), "guided_json guided_regex guided_choice guided_grammar structured_outputs regex ebnf format")
    | _off_at(([], ""), "allowed_token_ids bad_words banned_tokens banned_strings grammar_triggers logits_processors")
    | _off_at((False,), "grammar_lazy")
)
_ENDINGS = (
    _off_at(([],), "stop_token_ids stop_sequences")
    | _off_at((False,), "include_stop_str_in_output")
    | _off_at((0, -1), "t_max_predict_ms n_indent")
    | _off_at((), "max_new_tokens max_output_tokens num_predict truncate_prompt_tokens")
)
_OUTPUTS = _off_at((0,), "n_probs post_sampling_probs") | _off_at((), "prompt_logprobs") | {"skip_special_tokens": (1,)}
_NESTED_SETTINGS = _off_at(({}, []), "extra_body options lora")
_IN_ALL = _SAMPLERS | _CONSTRAINTS | _ENDINGS | _OUTPUTS | _NESTED_SETTINGS

IN_COMPLETIONS = (
    _IN_ALL | _off_at(([], "", 0), "messages tools top_logprobs input_suffix") | {"add_special_tokens": (True,)}
)
IN_INFILL = _IN_ALL | _off_at((False,), "return_tokens") | _off_at(("",), "suffix")
IN_CHATS = (
    _IN_ALL
    | _off_at((), "audio web_search_options moderation chat_template enable_thinking thinking think")
    | _off_at(([], {}, ""), "functions documents reasoning prompt suffix system")
    | _off_at((False,), "echo add_special_tokens")
    | _off_at((-1,), "reasoning_budget_tokens thinking_budget_tokens")
    | {"function_call": ("none",), "verbosity": ("medium",), "best_of": (1,)}
)
IN_MESSAGES = _off_at(([], {}), "audio function_call images") | _off_at((False,), "prefix partial")
IN_FUNCTIONS = _off_at(({},), "input_schema")
IN_EMBEDDINGS = (
    _off_at((), "messages truncate_prompt_tokens task prompt_name instruction output_dimension")
    | _off_at((True,), "normalize normalized add_special_tokens")
    | _off_at((False,), "late_chunking")
    | _off_at(("float",), "embedding_type output_dtype")
    | {"embd_normalize": (2,), "embed_dtype": ("float32",)}
)
IN_RERANK = (
    _off_at((), "truncate_prompt_tokens instruction")
    | _off_at((False,), "raw_scores return_embeddings")
    | {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1,)}
)
IN_DOCUMENTS = _off_at(("",), "image")
IN_TOKENIZE = (
    _off_at((), "chat_template reasoning_effort add_special")
    | _off_at((False,), "return_token_strs with_pieces")
    | _off_at((True,), "parse_special")
)
