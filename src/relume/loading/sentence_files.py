"""What sentence-transformers keeps beside a model: how to pool, the layers after that, prompts and a length limit."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from relume.formats.files import parse_json_object, quoted
from relume.models.encoder import EncoderConfig, PoolingMode, Task
from relume.models.metadata import MAX_CONTEXT, MAX_VOCABULARY, MAX_WIDTH, Metadata
from relume.sources.resolve import Source
from relume.types.errors import ModelError

_MODES: dict[str, PoolingMode] = {mode: mode for mode in get_args(PoolingMode)}
# In older files each mode was a flag. They are in the order in which the results are joined.
_OLDER_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_OWN_CLASS = "sentence_transformers."
# What a Transformer passes on to transformers, under an older and a newer name. These keys change no result.
_HARMLESS_ARGUMENTS = {
    ("model_args", "model_kwargs"): ("dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
    ("tokenizer_args", "processor_kwargs"): ("padding_side", "use_fast", "model_max_length"),  # the last is read
    ("config_args", "config_kwargs"): ("use_cache",),
}
_RERANKER_QUESTION = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."


class Module(NamedTuple):
    kind: str  # its class, with its package if that is not sentence-transformers
    path: str


@dataclass(frozen=True)
class TextSettings:
    """How a model wants its texts, and its vectors. The model cache keeps these as JSON."""

    max_length: int
    normalize: bool = True
    dimensions: int | None = None  # how many of a vector's first values to keep
    lower_case: bool = False
    pools_prompt: bool = True  # whether a prompt's tokens count in the pooling
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    default_prompt: str = ""

    def prompt_for(self, role: str | None) -> str:
        """`role` is "query", "document" or None."""
        names = _DOCUMENT_PROMPTS if role == "document" else (role,)
        return next((self.prompts[name] for name in names if name and self.prompts.get(name)), self.default_prompt)


def read_modules(source: Source) -> list[Module]:
    """Empty if the model is not one of sentence-transformers."""
    if "modules.json" not in source.files:
        return []
    listed = parse_json_object(f'{{"modules": {source.read_text("modules.json")}}}', f"modules.json of {source.name}")
    modules = listed["modules"]
    if not isinstance(modules, list) or not all(map(_is_module, modules)):
        raise ModelError(f"modules.json of {source.name} is not a list of modules; download it again")
    return [Module(_kind(each["type"]), each["path"]) for each in modules]


def _kind(name: str) -> str:
    """A model's own code may do anything under a usual name."""
    return name.rpartition(".")[2] if name.startswith(_OWN_CLASS) else name


def _is_module(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))


def module_file(source: Source, module: Module, name: str) -> str:
    if (role := f"{module.path}/{name}") not in source.files:
        raise ModelError(f"{source.name} lacks {quoted(role)}, which its modules.json calls for; download that too")
    return role


def module_settings(source: Source, module: Module) -> Metadata:
    role = module_file(source, module, "config.json")
    return Metadata(source.read_json(role), f"{role}: ")


def read_pooling(settings: Metadata) -> tuple[PoolingMode, ...]:
    if "pooling_mode" not in settings:
        flagged = zip(_MODES.values(), _OLDER_FLAGS, strict=True)
        return tuple(mode for mode, flag in flagged if settings.flag(f"pooling_mode_{flag}", False)) or ("mean",)
    named = settings.get("pooling_mode")
    names = named if isinstance(named, list) and 0 < len(named) <= len(_MODES) else [named]
    return tuple(settings.with_values(pooling_mode=name).choice("pooling_mode", _MODES) for name in names)


def read_scored_tokens(settings: Metadata) -> list[int]:
    """Of a LogitScore module: the token for no, if there is one, and the token for yes."""
    keys = ["false_token_id"] * ("false_token_id" in settings) + ["true_token_id"]
    return [settings.count(key, MAX_VOCABULARY, least=0) for key in keys]


def read_text_settings(source: Source, modules: list[Module], config: EncoderConfig, task: Task) -> TextSettings:
    own, shared = (
        Metadata(source.read_json(role), f"{role}: ")
        for role in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    _refuse_other_inputs(source, own, task)
    context_length, width = config.context_length, config.output_width
    # Newer versions keep the limit with the tokenizer, where a huge number means that there is none.
    stated = source.read_json("tokenizer_config.json").get("model_max_length")
    limit = stated if type(stated) is int and 0 < stated < context_length else context_length
    limit = own.count("max_seq_length", MAX_CONTEXT, limit)
    for key in ("tokenizer_args", "processor_kwargs"):
        limit = own.section(key).count("model_max_length", MAX_CONTEXT, limit)
    kept = shared.count("truncate_dim", MAX_WIDTH) if "truncate_dim" in shared else width
    prompts = {name: text or "" for name, text in shared.get("prompts", {}).items()} if _has_prompts(shared) else {}
    poolings = [module_settings(source, module) for module in modules if module.kind == "Pooling"]
    return TextSettings(
        max_length=min(limit, context_length),
        dimensions=kept if kept < width else None,
        normalize=not modules or modules[-1].kind == "Normalize",
        lower_case=own.flag("do_lower_case", False),
        pools_prompt=all(each.flag("include_prompt", True) for each in poolings),
        prompts=prompts,
        default_prompt=shared.choice("default_prompt_name", prompts) if "default_prompt_name" in shared else "",
    )


def _refuse_other_inputs(source: Source, own: Metadata, task: Task) -> None:
    """Settings with which a Transformer would read other tokens, or pass on other rows."""
    for key in ("query_length", "document_length", "query_expansion"):
        own.refuse(key)
    own.refuse("processing_kwargs", unless={})
    for names, harmless in _HARMLESS_ARGUMENTS.items():
        for name in names:
            own.section(name).refuse_all_but((*harmless, "trust_remote_code"))
    modalities = own.section("modality_config")
    modalities.section("text").refuse("method", unless="forward")
    if task == "embed":
        modalities.section("text").refuse("method_output_name", unless="last_hidden_state")
    if "message" in modalities and not (task == "rerank" and _RERANKER_QUESTION in _chat_template(source)):
        raise ModelError(
            f"{source.name} puts its texts into a chat template (modality_config in sentence_bert_config.json), and "
            "Relume writes only that of Qwen3-Reranker; use another model."
        )


def _chat_template(source: Source) -> str:
    if "chat_template.jinja" in source.files:
        return source.read_text("chat_template.jinja")
    return str(source.read_json("tokenizer_config.json").get("chat_template"))


def _has_prompts(settings: Metadata) -> bool:
    prompts = settings.get("prompts", {})
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise settings.invalid("prompts", "an object of texts")
    return bool(prompts)
