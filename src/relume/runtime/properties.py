"""The arguments that every pipeline's constructor takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from relume.backends.devices import is_native
from relume.engine.cache.disk.options import PromptCacheOptions
from relume.engine.graph_cache import choose_capacity
from relume.loading.options import DEFAULT_PROMPT_CACHE_LIMIT, LoadOptions, parse_kv_precision, parse_size
from relume.sources.source import Source
from relume.text.tokenizer import Tokenizer
from relume.types.adapters import AdapterConfig
from relume.types.errors import ConfigError
from relume.types.generation_config import GenerationConfig
from relume.types.hints import HINTS, without_hints
from relume.types.scheduler_config import SchedulerConfig
from relume.types.settings import MAX, brief, flag, require, unknown_name, unsupported

if TYPE_CHECKING:
    from relume.models.encoder import PoolingMode

Model = str | PathLike[str] | bytes  # a GGUF file, a Hugging Face folder, a hub name, or a GGUF's content

_LOAD_OPTIONS = {each.name for each in fields(LoadOptions)}
_OPENVINO_NAMES = {
    "CACHE_DIR": "cache_dir",
    "INFERENCE_NUM_THREADS": "threads",
    "KV_CACHE_PRECISION": "kv_cache_type",
    "INFERENCE_PRECISION_HINT": "precision",
}
# OpenVINO's properties that are accepted with the one value that describes Relume.
_FIXED: dict[str, Any] = {"enable_save_ov_model": False}
_UNSUPPORTED = {"extensions": "OpenVINO extensions"}
_PROPERTY_DICTS = ("config", "properties")
_OTHER_DICTS = ("tokenizer_properties", "vision_encoder_properties", "DEVICE_PROPERTIES")
_TOWER_OPTIONS = ("mmproj", "max_image_tokens")


@dataclass(frozen=True)
class DraftModel:
    """A smaller model with the same vocabulary, or a draft head, to be loaded by the pipeline that it is given to."""

    model: Model = field(repr=False)
    options: Mapping[str, Any]

    def load_options(self, main: LoadOptions) -> LoadOptions:
        return replace(replace(main, quantize=None, max_context=None), **self.options)


def draft_model(models_path: Model, device: str = "", **properties: Any) -> DraftModel:
    """The value for a pipeline's `draft_model` property. Device, threads and caches default to the pipeline's."""
    options = _load_options("draft model", properties, {"device": device} if device else {})
    LoadOptions(**options)
    return DraftModel(models_path, options)


def default_scheduler_config() -> SchedulerConfig:
    """For one user, whose next prompt is likely to begin as the last one did."""
    return SchedulerConfig(max_num_batched_tokens=MAX, enable_prefix_caching=True)


@dataclass(frozen=True)
class TowerOptions:
    """How the vision tower is found, loaded and used."""

    load: LoadOptions = field(default_factory=LoadOptions)
    mmproj: Model | Source | None = field(default=None, repr=False)
    max_image_tokens: int | None = None
    required: bool = False  # whether it loads with the decoder, and not with the first picture

    def __post_init__(self) -> None:
        most = self.max_image_tokens
        valid = most is None or (type(most) is int and most > 0)
        require(valid, f"max_image_tokens must be a whole number above 0, not {brief(most)}")


@dataclass(frozen=True)
class Properties:
    load: LoadOptions = field(default_factory=LoadOptions)
    tower: TowerOptions = field(default_factory=TowerOptions)
    tokenizer: Tokenizer | None = None
    chat_template: str | None = None  # in place of the tokenizer's own
    generation_config: GenerationConfig | None = None
    scheduler_config: SchedulerConfig | None = None
    adapters: AdapterConfig | None = None  # for requests that choose none of their own
    graph_cache_capacity: int | None = None
    draft_model: DraftModel | None = None
    prompt_lookup: bool = False
    mtp: bool | Literal["auto"] = False  # whether the model's own head drafts; "auto" is if it has one
    allow_control_tokens: bool = False  # whether the text of a message may spell special tokens
    prompt_cache: bool | Literal["auto"] = False  # whether long prompts are kept on disk; "auto" is if they can be
    prompt_cache_limit: int | str | None = None  # bytes, or a size such as "20GB"
    pooling: "PoolingMode | None" = None  # the server's, for an embedder. No keyword: a pipeline has it in its config

    def __post_init__(self) -> None:
        for name, kind, description in (
            ("tokenizer", Tokenizer, "a Tokenizer"),
            ("chat_template", str, "the text of a template"),
            ("generation_config", GenerationConfig, "a GenerationConfig"),
            ("scheduler_config", SchedulerConfig, "a SchedulerConfig"),
            ("adapters", AdapterConfig, "an AdapterConfig"),
            ("draft_model", DraftModel, "what draft_model(...) returns"),
        ):
            value = getattr(self, name)
            require(value is None or isinstance(value, kind), f"{name} must be {description}, not {brief(value)}")
        flag("prompt_lookup", self.prompt_lookup)
        flag("allow_control_tokens", self.allow_control_tokens)
        require(not (self.prompt_lookup and self.draft_model), "choose prompt_lookup or a draft model, not both")
        for name in ("mtp", "prompt_cache"):
            value = getattr(self, name)
            is_valid = isinstance(value, bool) or (isinstance(value, str) and value == "auto")
            require(is_valid, f'{name} must be True, False or "auto", not {brief(value)}')
        require(not (self.mtp is True and self.draft_model), "choose mtp or a draft model, not both")
        choose_capacity(self.graph_cache_capacity)
        if self.scheduler_config:
            self.scheduler_config.validate()
        self.prompt_cache_options()  # so that a mistake costs no load

    def prompt_cache_options(self) -> PromptCacheOptions | None:
        """None if there is to be no prompt cache."""
        limit = parse_size(DEFAULT_PROMPT_CACHE_LIMIT if self.prompt_cache_limit is None else self.prompt_cache_limit)
        required, folder = self.prompt_cache is True, self.load.cache_dir
        if not folder:
            lacking = "a folder; give cache_dir too"
        elif self.scheduler_config and not self.scheduler_config.enable_prefix_caching:
            lacking = "prefix caching; set enable_prefix_caching in the SchedulerConfig"
        elif not is_native(self.load.device):
            lacking = f'the device "CPU", since {brief(self.load.device)} does not give the same bits in every run'
        else:
            return PromptCacheOptions(folder, limit, required) if self.prompt_cache else None
        require(not required, f"prompt_cache needs {lacking}")
        return None


def read_properties(names: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Properties:
    """From a constructor's arguments after the model: an optional Tokenizer, then those in `names`, then keywords."""
    if arguments and isinstance(arguments[0], Tokenizer):
        names = ["tokenizer", *names]
    if len(arguments) > len(names):
        raise TypeError(f"expected at most these arguments after the model: {', '.join(names)}")
    given = _in_own_names([dict(zip(names, arguments, strict=False)), keywords])
    given = _in_own_names([given, *[_take_dict(given, name) for name in _PROPERTY_DICTS]])
    for_tokenizer, for_tower, by_device = (_take_dict(given, name) for name in _OTHER_DICTS)
    for_tokenizer = without_hints(for_tokenizer)
    require(not for_tokenizer, f"tokenizer_properties can hold only performance hints, not {brief(for_tokenizer)}")
    own = {each.name for each in fields(Properties)} - {"load", "tower", "pooling"}
    known = {*own, *_LOAD_OPTIONS, *_TOWER_OPTIONS, *_OTHER_DICTS}
    for name in given.keys() - known:
        raise unknown_name("property", str(name), {*known, *HINTS})
    shared = LoadOptions(**{name: given.pop(name) for name in _LOAD_OPTIONS & given.keys()})
    for_tower = _load_options("vision encoder", for_tower)
    require("max_context" not in for_tower, "max_context is the decoder's; for the tower, set max_image_tokens")
    require(for_tower.pop("kv_cache_type", "f16") == "f16", "a vision tower has no KV cache; set it for the decoder")
    load, tower_load = _for_each_part(shared, for_tower, by_device)
    tower = {name: value for name in _TOWER_OPTIONS if (value := given.pop(name, None)) is not None}
    return Properties(load, TowerOptions(tower_load, required=bool(tower or for_tower), **tower), **given)


def _for_each_part(
    shared: LoadOptions, for_tower: dict[str, Any], by_device: dict[str, Any]
) -> tuple[LoadOptions, LoadOptions]:
    """The decoder's and the tower's. A part's own options beat its device's, and those the shared ones."""
    devices = {str(name).upper(): _load_options("device", _take_dict(by_device, name)) for name in list(by_device)}
    used = shared.device.upper(), replace(shared, **for_tower).device.upper()
    for name, options in devices.items():
        if not options:  # it had only hints
            continue
        require(name in used, f"DEVICE_PROPERTIES names {brief(name)}, where nothing runs; use {used[0]!r}")
        require("device" not in options, "DEVICE_PROPERTIES cannot change a device; use vision_encoder_properties")
    decoder = replace(shared, **devices.get(used[0], {}))
    # A tower has no KV cache, and only the CPU has a choice of precision. Another device would refuse either.
    inherited = replace(shared, kv_cache_type="f16", precision=shared.precision if is_native(used[1]) else None)
    tower = replace(inherited, **devices.get(used[1], {}))
    # Four bits would spoil a tower's embeddings, and it is bound by arithmetic, not by memory.
    return decoder, replace(replace(tower, quantize=tower.quantize and "q8_0"), **for_tower)


def _take_dict(given: dict[str, Any], name: str) -> dict[str, Any]:
    value = given.pop(name, None) or {}
    require(isinstance(value, Mapping), f"{name} must be a dict of properties, not {brief(value)}")
    return dict(value)


def _load_options(whose: str, *groups: Mapping[str, Any]) -> dict[str, Any]:
    options = _in_own_names(groups)
    for name in options.keys() - _LOAD_OPTIONS:
        raise unknown_name(f"{whose} property", str(name), _LOAD_OPTIONS)
    return options


def _in_own_names(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name, value in (item for group in groups for item in without_hints(group).items()):
        if name in _UNSUPPORTED:
            raise unsupported(name, _UNSUPPORTED[name])
        if name in _FIXED:
            require(value == _FIXED[name], f"{name} can only be {_FIXED[name]!r} in Relume, not {brief(value)}")
            continue
        if name == "INFERENCE_NUM_THREADS":  # OpenVINO takes text too, and 0 for its own choice
            value = (int(value) or None) if str(value).isdecimal() else value
        own_name = _OPENVINO_NAMES.get(name, name)
        if own_name == "kv_cache_type":
            value = parse_kv_precision(value)
            if merged.get(own_name) == value:
                continue  # programs may repeat it
        if own_name in merged:
            raise ConfigError(f"{own_name} is given twice; keep one")
        merged[own_name] = value
    return merged
