"""The options that several commands share, each declared once."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from relume.cli.terminal import is_terminal, note, show_log
from relume.types.adapters import AdapterConfig
from relume.types.chat_history import ChatHistory, Message
from relume.types.errors import ConfigError
from relume.types.metrics import LoadReport
from relume.types.settings import require
from relume.types.structured_output import StructuredOutputConfig

_MODEL, _GENERATION, _RAY = "Model", "Generation", "Ray"  # the panels of --help
_CHAT, _PICTURES = "Chat", "Pictures"
RANDOM_SEED = -1


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **settings)


ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder, a hub name as in owner/name@REVISION:Q4_K_M (both ends optional), "
        "or a huggingface.co address.",
    ),
]
Pooling = Annotated[
    Literal["cls", "mean", "lasttoken"] | None,
    Option(help="How an embedder makes one vector of a text's tokens. Default: as its files say."),
]
CacheDir = Annotated[Path | None, _option(_MODEL, "Where converted models are kept.", envvar="RELUME_CACHE_DIR")]
KVCacheType = Annotated[str, _option(_MODEL, "f16, the default, or u8 for about half the memory.", metavar="f16|u8")]
Precision = Annotated[
    str | None, _option(_MODEL, "Of products with BF16 weights. Default: the faster.", metavar="f32|bf16")
]
Refresh = Annotated[bool, _option(_MODEL, "Ask the hub for a newer version of a downloaded model.", "--refresh")]
ChatTemplate = Annotated[
    Path | None, _option(_CHAT, "A Jinja chat template to use in place of the model's.", metavar="FILE", readable=False)
]
Raw = Annotated[bool, _option(_CHAT, "Continue the text as it is, without the chat template.", "--raw")]


def cache_folder(given: Path | None) -> Path:
    if given is not None:
        return given.expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("relume", appauthor=False)


def template_property(file: Path | None) -> dict[str, Any]:
    """The keyword for a pipeline. It holds the text, so that the nodes of a cluster need not have the file."""
    if file is None:
        return {}
    from relume.cli.template_file import read_template

    return {"chat_template": read_template(file)}


def warn_of_no_template(model: str) -> None:
    note(
        f"warning: {model} has no chat template, so it continues the text as it is; "
        "give --chat-template FILE, or --raw if that is meant",
        dim=False,
    )


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Make each field of a dataclass parameter an option of the command, and hand it the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run(**values: Any) -> None:
        made = {name: groups[name](**{member: values.pop(member) for member in members[name]}) for name in groups}
        command(**values, **made)

    flat = [member for name in own for member in members.get(name, {name: own[name]}).values()]
    run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


@dataclass(frozen=True)
class LoadingOptions:
    """Those that suit any model, whether or not it generates."""

    device: Annotated[str, _option(_MODEL, "The device to run on. Default: CPU.")] = "CPU"
    threads: Annotated[int | None, _option(_MODEL, "Default: one for each fast physical core.", min=1)] = None
    quantize: Annotated[str | None, _option(_MODEL, "Quantise a float model: q8_0, q4_k or q4_0.")] = None
    cache_dir: CacheDir = None
    cache_limit: Annotated[
        str | None, _option(_MODEL, "The most that the model cache holds, such as 20GB.", envvar="RELUME_CACHE_LIMIT")
    ] = None
    no_cache: Annotated[bool, _option(_MODEL, "Convert in memory and write nothing.", "--no-cache")] = False
    refresh: Refresh = False
    verbose: Annotated[bool, _option(_MODEL, "Show the stages of loading.", "--verbose", "-v")] = False

    def __post_init__(self) -> None:
        show_log(self.verbose)

    def properties(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("device", "threads", "quantize", "cache_limit", "refresh")},
            "cache_dir": None if self.no_cache else cache_folder(self.cache_dir),
            "progress": is_terminal("stderr"),
        }

    def report(self, load: LoadReport) -> None:
        """Say so if loading wrote to the user's disk."""
        if load.cache == "miss" and not self.verbose:
            note(f"Wrote the converted model to the cache in {cache_folder(self.cache_dir)}; later starts are faster.")


@dataclass(frozen=True)
class ModelOptions(LoadingOptions):
    max_context: Annotated[int | None, _option(_MODEL, "Limit prompt and answer to this many tokens.", min=1)] = None
    kv_cache_size: Annotated[
        int | None, _option(_MODEL, "The KV cache, in GiB. Default: as needed, of the memory that is left.", min=1)
    ] = None
    kv_cache_type: KVCacheType = "f16"
    precision: Precision = None
    no_prompt_cache: Annotated[
        bool, _option(_MODEL, "Do not keep long prompts on disk, or look for them there.", "--no-prompt-cache")
    ] = False
    prompt_cache_limit: Annotated[
        str | None,
        _option(
            _MODEL,
            "The most that generate, chat and serve keep of prompts. Default: 10GB.",
            envvar="RELUME_PROMPT_CACHE_LIMIT",
        ),
    ] = None
    draft_model: Annotated[
        str | None, _option(_MODEL, "Speculate with a smaller model of the family, an MTP file or Gemma's assistant.")
    ] = None
    mtp: Annotated[
        bool | None,
        _option(_MODEL, "Speculate with the model's draft head. Default: on the CPU, if it has one.", "--mtp/--no-mtp"),
    ] = None
    prompt_lookup: Annotated[
        bool,
        _option(
            _MODEL, "Speculate from the text so far, as generate, chat and serve do on the CPU.", "--prompt-lookup"
        ),
    ] = False
    no_prompt_lookup: Annotated[bool, _option(_MODEL, "Do not speculate from the text.", "--no-prompt-lookup")] = False
    lora: Annotated[
        list[str] | None,
        _option(_MODEL, "Apply a LoRA adapter, with a weight as in ADAPTER:0.5. May be repeated.", metavar="ADAPTER"),
    ] = None
    mmproj: Annotated[str | None, _option(_PICTURES, "A GGUF's vision tower. Default: the one beside it.")] = None
    max_image_tokens: Annotated[int | None, _option(_PICTURES, "Scale pictures down to this many tokens.", min=1)] = (
        None
    )
    vision_device: Annotated[str | None, _option(_PICTURES, "The vision tower's device. Default: --device.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.prompt_lookup and self.no_prompt_lookup), "give --prompt-lookup or --no-prompt-lookup, not both"
        )

    def properties(self, interactive: bool = False) -> dict[str, Any]:
        """The keywords for a pipeline. `interactive` commands have prompt lookup and the prompt cache by default."""
        from relume.runtime.properties import default_scheduler_config, draft_model

        suits_drafts = self._suits_drafts()
        scheduler = default_scheduler_config()
        scheduler.cache_size = self.kv_cache_size or 0
        return {
            **super().properties(),
            "scheduler_config": scheduler,
            "max_context": self.max_context,
            "kv_cache_type": self.kv_cache_type,
            "precision": self.precision,
            "prompt_cache": "auto" if interactive and not self.no_prompt_cache else False,
            "prompt_cache_limit": self.prompt_cache_limit,
            "draft_model": None if self.draft_model is None else draft_model(self.draft_model),
            "prompt_lookup": self.prompt_lookup or (interactive and suits_drafts and not self.no_prompt_lookup),
            "mtp": self.mtp if self.mtp is not None else "auto" if suits_drafts else False,
            "adapters": self._adapters(),
            "mmproj": self.mmproj,
            "max_image_tokens": self.max_image_tokens,
            "vision_encoder_properties": {} if self.vision_device is None else {"device": self.vision_device},
        }

    def _adapters(self) -> AdapterConfig | None:
        if not self.lora:
            return None
        from relume.cli.lora import read_adapters

        return read_adapters(self.lora)

    def _suits_drafts(self) -> bool:
        """On other devices, drafts may change an answer, and each padded size of a step is another graph to capture."""
        from relume.backends.devices import is_native

        return self.draft_model is None and is_native(self.device)


@dataclass(frozen=True)
class RayOptions:
    replicas: Annotated[int | None, _option(_RAY, "Run this many copies of the model, on Ray.", min=1, max=1024)] = None
    ray_address: Annotated[str | None, _option(_RAY, "The cluster to join. Default: start one on this machine.")] = None

    def __post_init__(self) -> None:
        require(self.replicas or self.ray_address is None, "--ray-address needs --replicas")


@dataclass(frozen=True)
class ChatOptions:
    system: Annotated[str | None, _option(_CHAT, "A system message to put first.")] = None
    thinking: Annotated[
        bool | None, _option(_CHAT, "Default: as the chat template has it.", "--thinking/--no-thinking")
    ] = None
    reasoning_effort: Annotated[
        Literal["low", "medium", "high"] | None,
        _option(_CHAT, "How long gpt-oss and its like think: low, medium or high.", metavar="EFFORT"),
    ] = None
    chat_template: ChatTemplate = None

    @property
    def given(self) -> bool:
        return bool(self.system or self._variables)

    @property
    def _variables(self) -> dict[str, Any]:
        variables = {"enable_thinking": self.thinking, "reasoning_effort": self.reasoning_effort}
        return {name: value for name, value in variables.items() if value is not None}

    @property
    def _first_flag(self) -> str:
        switch = {True: "--thinking", False: "--no-thinking", None: "--reasoning-effort"}
        return "--system" if self.system else switch[self.thinking]

    def refuse_with(self, raw: bool) -> None:
        require(not (raw and self.given), f"{self._first_flag} needs the chat template; leave out --raw")
        require(not (raw and self.chat_template), "give --chat-template or --raw, not both")

    def check_template(self, template: str) -> None:
        require(
            template or not self.given,
            f"this model has no chat template; leave out {self._first_flag}, or give --chat-template FILE",
        )
        usable = self.thinking is None or "enable_thinking" in template
        require(usable, "this model's chat template has no switch for thinking; leave out --thinking and --no-thinking")
        usable = self.reasoning_effort is None or "reasoning_effort" in template
        require(usable, "this model's chat template takes no reasoning effort; leave out --reasoning-effort")

    def history(self, given: str | Sequence[Message]) -> ChatHistory:
        """A question, or messages, with these options."""
        chat = ChatHistory([{"role": "user", "content": given}] if isinstance(given, str) else given)
        if self.system and next(iter(chat)).get("role") != "system":
            chat = ChatHistory([{"role": "system", "content": self.system}, *chat])
        chat.set_extra_context(self._variables)
        return chat


@dataclass(frozen=True)
class GenerationOptions:
    """What is not given follows the model's own defaults."""

    max_new_tokens: Annotated[int | None, _option(_GENERATION, "Default: until the model stops.", min=1)] = None
    temperature: Annotated[float | None, _option(_GENERATION, "0 is greedy; above 0 samples.", min=0)] = None
    top_p: Annotated[float | None, _option(_GENERATION, "Sample from the likeliest tokens with this mass.")] = None
    top_k: Annotated[int | None, _option(_GENERATION, "Sample from this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, _option(_GENERATION, "Sample from tokens this likely beside the best.")] = None
    seed: Annotated[int | None, _option(_GENERATION, "Makes sampling repeatable; -1 is random.", min=-1)] = None
    repetition_penalty: Annotated[float | None, _option(_GENERATION, "Above 1, discourages repeated tokens.")] = None
    presence_penalty: Annotated[float | None, _option(_GENERATION, "Taken off a used token, once.")] = None
    frequency_penalty: Annotated[float | None, _option(_GENERATION, "Taken off a token for each use.")] = None
    stop: Annotated[list[str] | None, _option(_GENERATION, "End before this text. May be repeated.")] = None
    json_schema: Annotated[str | None, _option(_GENERATION, "Answer by this JSON schema, or that in this file.")] = None
    regex: Annotated[str | None, _option(_GENERATION, "Answer with a match of this regular expression.")] = None

    def fields(self, default_seed: int = RANDOM_SEED) -> dict[str, Any]:
        """The keywords for `generate`. They are checked here, so that a mistake costs no load."""
        from relume.types.generation_config import GenerationConfig

        fields = self._given("top_p", "top_k", "min_p")
        if self.temperature == 0:
            require(not fields, "--top-p, --top-k and --min-p need sampling; raise --temperature above 0")
            fields["do_sample"] = False
        elif fields := fields | self._given("temperature"):
            fields["do_sample"] = True
        fields |= self._given("max_new_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty")
        seed = default_seed if self.seed is None else self.seed
        fields["rng_seed"] = int.from_bytes(os.urandom(4)) if seed == RANDOM_SEED else seed
        if self.stop:
            fields["stop_strings"] = sorted(set(self.stop))
        if self.json_schema is not None or self.regex is not None:
            fields["structured_output_config"] = StructuredOutputConfig(json_schema=self._schema(), regex=self.regex)
        GenerationConfig(eos_token_id=0, **fields).validate()
        return fields

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _schema(self) -> str | None:
        if self.json_schema is None or self.json_schema.lstrip().startswith("{"):
            return self.json_schema
        try:
            return Path(self.json_schema).read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise ConfigError(f"{self.json_schema} is not UTF-8 text; save it as UTF-8") from None
