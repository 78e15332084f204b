"""The arguments that every pipeline's constructor takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any

from relume.engine.graph_cache import choose_capacity
from relume.loading.options import LoadOptions
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError
from relume.types.generation_config import GenerationConfig
from relume.types.scheduler_config import SchedulerConfig
from relume.types.settings import brief, flag, require, unknown_name, unsupported

Model = str | PathLike[str] | bytes  # a GGUF file, a Hugging Face folder, a hub name, or a GGUF's content

_LOAD_OPTIONS = {each.name for each in fields(LoadOptions)}
_OPENVINO_NAMES = {"CACHE_DIR": "cache_dir", "INFERENCE_NUM_THREADS": "threads"}
# OpenVINO's properties that are accepted with the one value that describes Relume.
_FIXED: dict[str, Any] = {"ATTENTION_BACKEND": "PA", "KV_CACHE_PRECISION": "f16", "enable_save_ov_model": False}
_UNSUPPORTED = {"adapters": "LoRA adapters", "extensions": "OpenVINO extensions"}
_PROPERTY_DICTS = ("config", "properties")
_EMPTY_DICTS = ("tokenizer_properties", "vision_encoder_properties")


@dataclass(frozen=True)
class DraftModel:
    """A smaller model with the same vocabulary, to be loaded by the pipeline that it is given to."""

    model: Model = field(repr=False)
    options: Mapping[str, Any]

    def load_options(self, main: LoadOptions) -> LoadOptions:
        return replace(replace(main, quantize=None, max_context=None), **self.options)


def draft_model(models_path: Model, device: str = "", **properties: Any) -> DraftModel:
    """The value for a pipeline's `draft_model` property. Device, threads and cache default to the pipeline's."""
    options = _in_own_names([properties, {"device": device} if device else {}])
    for name in options.keys() - _LOAD_OPTIONS:
        raise unknown_name("draft model property", name, _LOAD_OPTIONS)
    LoadOptions(**options)
    return DraftModel(models_path, options)


@dataclass(frozen=True)
class Properties:
    load: LoadOptions = field(default_factory=LoadOptions)
    tokenizer: Tokenizer | None = None
    generation_config: GenerationConfig | None = None
    scheduler_config: SchedulerConfig | None = None
    graph_cache_capacity: int | None = None
    draft_model: DraftModel | None = None
    prompt_lookup: bool = False
    allow_control_tokens: bool = False  # whether the text of a message may spell special tokens

    def __post_init__(self) -> None:
        for name, kind, description in (
            ("tokenizer", Tokenizer, "a Tokenizer"),
            ("generation_config", GenerationConfig, "a GenerationConfig"),
            ("scheduler_config", SchedulerConfig, "a SchedulerConfig"),
            ("draft_model", DraftModel, "what draft_model(...) returns"),
        ):
            value = getattr(self, name)
            require(value is None or isinstance(value, kind), f"{name} must be {description}, not {brief(value)}")
        flag("prompt_lookup", self.prompt_lookup)
        flag("allow_control_tokens", self.allow_control_tokens)
        require(not (self.prompt_lookup and self.draft_model), "choose prompt_lookup or a draft model, not both")
        choose_capacity(self.graph_cache_capacity)
        if self.scheduler_config:
            self.scheduler_config.validate()


def read_properties(names: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Properties:
    """From a constructor's arguments after the model: an optional Tokenizer, then those in `names`, then keywords."""
    if arguments and isinstance(arguments[0], Tokenizer):
        names = ["tokenizer", *names]
    if len(arguments) > len(names):
        raise TypeError(f"expected at most these arguments after the model: {', '.join(names)}")
    given = _in_own_names([dict(zip(names, arguments, strict=False)), keywords])
    dicts = {name: given.pop(name, None) or {} for name in (*_PROPERTY_DICTS, *_EMPTY_DICTS)}
    for name, value in dicts.items():
        require(isinstance(value, Mapping), f"{name} must be a dict of properties, not {brief(value)}")
        require(name in _PROPERTY_DICTS or not value, f"{name} must be empty, not {brief(value)}")
    given = _in_own_names([given, *dicts.values()])
    own = {each.name for each in fields(Properties)} - {"load"}
    for name in given.keys() - own - _LOAD_OPTIONS:
        raise unknown_name("property", str(name), own | _LOAD_OPTIONS)
    load = LoadOptions(**{name: given.pop(name) for name in _LOAD_OPTIONS & given.keys()})
    return Properties(load, **given)


def _in_own_names(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name, value in (item for group in groups for item in group.items()):
        if name in _UNSUPPORTED:
            raise unsupported(name, _UNSUPPORTED[name])
        if name in _FIXED:
            require(value == _FIXED[name], f"{name} can only be {_FIXED[name]!r} in Relume, not {brief(value)}")
            continue
        if name == "INFERENCE_NUM_THREADS":  # OpenVINO takes text too, and 0 for its own choice
            value = (int(value) or None) if str(value).isdecimal() else value
        own_name = _OPENVINO_NAMES.get(name, name)
        if own_name in merged:
            raise ConfigError(f"{own_name} is given twice; keep one")
        merged[own_name] = value
    return merged
