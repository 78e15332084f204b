"""How one request chooses its tokens and when it ends."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from relume.types.adapters import AdapterConfig
from relume.types.errors import ConfigError
from relume.types.parser import Parser, parsers_of
from relume.types.settings import MAX, Check, Settings, brief, count, integer, number, require
from relume.types.statuses import StopCriteria
from relume.types.structured_output import StructuredOutputConfig

MAX_SEQUENCES = 1024  # beams or samples of one request

# What generation_config.json may set. Its other keys are transformers' own.
_FILE_KEYS = (
    *("max_new_tokens", "max_length", "min_new_tokens", "ignore_eos", "stop_strings", "include_stop_str_in_output"),
    *("echo", "logprobs", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "num_return_sequences"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "no_repeat_ngram_size"),
    *("num_assistant_tokens", "assistant_confidence_threshold", "max_ngram_size"),
)
_EARLY_STOPPING = {"True": StopCriteria.EARLY, "False": StopCriteria.HEURISTIC, "never": StopCriteria.NEVER}


def _items(name: str, value: Any) -> list[Any]:
    require(isinstance(value, Iterable), f"{name} must be a set or a list, not {brief(value)}")
    return [value] if isinstance(value, str | bytes) else list(value)


def _token_ids(name: str, value: Any) -> set[int]:
    return {count(f"an id in {name}", item) for item in _items(name, value)}


def _strings(name: str, value: Any) -> set[str]:
    items = _items(name, value)
    for item in items:
        require(isinstance(item, str) and item, f"{name} must hold non-empty strings, not {brief(item)}")
    return set(items)


def _biases(name: str, value: Any) -> dict[int, float]:
    require(isinstance(value, Mapping), f"{name} must be a dict from token ids to numbers, not {brief(value)}")
    return {
        count(f"an id in {name}", token): -math.inf if bias == -math.inf else number(f"{name}[{token}]", bias)
        for token, bias in value.items()
    }


def _criteria(name: str, value: Any) -> StopCriteria:
    require(isinstance(value, StopCriteria), f"{name} must be a StopCriteria, not {brief(value)}")
    return StopCriteria(value)


def _structure(name: str, value: Any) -> Any:
    require(
        isinstance(value, StructuredOutputConfig | None), f"{name} must be a StructuredOutputConfig, not {brief(value)}"
    )
    return value


def _adapters(name: str, value: Any) -> Any:
    require(isinstance(value, AdapterConfig | None), f"{name} must be an AdapterConfig, not {brief(value)}")
    return value


class GenerationConfig(Settings):
    """A field's name and type are checked when it is set; ranges and combinations by `validate`."""

    max_new_tokens: int = MAX
    max_length: int = MAX  # prompt included; the budget only if max_new_tokens is unset
    min_new_tokens: int = 0
    eos_token_id: int = -1
    stop_token_ids: set[int] = set()  # noqa: RUF012 (__init__ gives each instance its own)
    stop_strings: set[str] = set()  # noqa: RUF012
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    echo: bool = False
    logprobs: int = 0  # above 0: raw log-probabilities, with this many of the likeliest tokens at each position
    apply_chat_template: bool = True

    repetition_penalty: float = 1.0
    repetition_window: int = MAX  # the last tokens of prompt and output that repetition_penalty acts on
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}  # noqa: RUF012

    do_sample: bool = False
    rng_seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = MAX  # 0 is off too
    min_p: float = 0.0
    num_return_sequences: int = 1

    num_beams: int = 1
    num_beam_groups: int = 1
    diversity_penalty: float = 0.0
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = MAX
    stop_criteria: StopCriteria = StopCriteria.HEURISTIC

    num_assistant_tokens: int = 0
    assistant_confidence_threshold: float = 0.0
    max_ngram_size: int = 0

    structured_output_config: StructuredOutputConfig | None = None
    parsers: Sequence[Parser] = ()
    adapters: AdapterConfig | None = None  # None is the pipeline's own, and an empty one is none

    pruning_ratio: int = 0
    relevance_weight: float = 0.5
    branching_factor: int = 1
    tree_depth: int = 0
    return_omni_outputs: bool = False

    _checks: ClassVar[Mapping[str, Check]] = {
        "eos_token_id": integer,
        "stop_token_ids": _token_ids,
        "stop_strings": _strings,
        "logit_bias": _biases,
        "stop_criteria": _criteria,
        "structured_output_config": _structure,
        "parsers": lambda _, value: parsers_of(Parser, value),
        "adapters": _adapters,
    }
    _unsupported: ClassVar[Mapping[str, str]] = {
        "return_omni_outputs": "speech output",
        **dict.fromkeys(("pruning_ratio", "relevance_weight"), "image token pruning"),
        **dict.fromkeys(("branching_factor", "tree_depth"), "tree drafts"),
    }

    def __init__(self, json_path: str | PathLike[str] | None = None, **fields: Any) -> None:
        super().__init__(stop_token_ids=(), stop_strings=(), logit_bias={})
        if json_path is not None:
            try:
                values = json.loads(Path(json_path).read_text(encoding="utf-8-sig"))
            except (OSError, ValueError, TypeError) as error:
                raise ConfigError(f"cannot read a generation config from {json_path}: {error}") from None
            require(isinstance(values, dict), f"{json_path} must hold a JSON object")
            self._read(values)
        self.update_generation_config(**fields)

    @classmethod
    def from_model_defaults(cls, values: Mapping[str, Any]) -> Self:
        """From the content of a generation_config.json."""
        config = cls()
        config._read(values)
        return config

    def _read(self, values: Mapping[str, Any]) -> None:
        self._update({key: values[key] for key in _FILE_KEYS if values.get(key) is not None})
        if not (self.no_repeat_ngram_size and self.is_beam_search()):  # transformers writes 0 for "off"
            self.no_repeat_ngram_size = MAX
        self.stop_criteria = _EARLY_STOPPING.get(str(values.get("early_stopping")), self.stop_criteria)
        if (eos := values.get("eos_token_id")) is not None:
            for token in reversed(eos if isinstance(eos, list) else [eos]):
                self.set_eos_token_id(token)

    @classmethod
    def greedy(cls) -> Self:
        return cls(max_new_tokens=30)

    @classmethod
    def beam_search(cls) -> Self:
        return cls(num_beams=4, num_beam_groups=2, diversity_penalty=2.0, num_return_sequences=3, max_new_tokens=100)

    @classmethod
    def multinomial(cls) -> Self:
        return cls(
            do_sample=True,
            temperature=0.9,
            top_p=0.9,
            top_k=20,
            num_return_sequences=3,
            presence_penalty=0.01,
            frequency_penalty=0.1,
            min_new_tokens=15,
            max_new_tokens=30,
        )

    def copy(self) -> Self:
        twin = super().copy()
        twin.adapters = copy(self.adapters)
        return twin

    __copy__ = copy

    def update_generation_config(self, **fields: Any) -> None:
        self._update(fields)
        if "eos_token_id" in fields:
            self.set_eos_token_id(self.eos_token_id)

    def set_eos_token_id(self, tokenizer_eos_token_id: int) -> None:
        self.eos_token_id = tokenizer_eos_token_id
        if self.eos_token_id != -1:
            self.stop_token_ids.add(self.eos_token_id)

    def is_greedy_decoding(self) -> bool:
        return not self.do_sample and not self.is_beam_search()

    def is_multinomial(self) -> bool:
        return self.do_sample

    def is_beam_search(self) -> bool:
        return self.num_beams > 1

    def is_assisting_generation(self) -> bool:
        return self.num_assistant_tokens > 0 or self.assistant_confidence_threshold > 0

    def is_prompt_lookup(self) -> bool:
        return self.max_ngram_size > 0 and self.num_assistant_tokens > 0

    def is_tree_search(self) -> bool:
        return False

    def validate(self) -> None:
        self._update({name: getattr(self, name) for name in ("stop_token_ids", "stop_strings", "logit_bias")})
        self._validate_ending()
        self._validate_choosing()
        self._validate_beams()
        self._validate_drafting()
        if self.structured_output_config is not None:
            self.structured_output_config.validate()

    def _require(self, name: str, condition: object, rule: str) -> None:
        if not condition:
            raise ConfigError(f"{name} must be {rule}, not {getattr(self, name)}")

    def _validate_ending(self) -> None:
        has_length = self.max_new_tokens != MAX or self.max_length != MAX
        self._require("max_new_tokens", self.max_new_tokens or self.echo, "above 0 unless echo is set")
        self._require("max_length", self.max_length, "above 0")
        budget = self.max_new_tokens
        self._require("min_new_tokens", self.min_new_tokens <= budget, f"at most max_new_tokens ({budget})")
        self._require("eos_token_id", self.eos_token_id in {-1, *self.stop_token_ids}, "-1 or one of stop_token_ids")
        require(has_length or not self.ignore_eos, "ignore_eos needs max_new_tokens or max_length")
        require(
            has_length or self.stop_token_ids or self.stop_strings,
            "nothing ends this generation; set max_new_tokens, max_length, stop_token_ids or stop_strings",
        )

    def _validate_choosing(self) -> None:
        self._require("repetition_penalty", self.repetition_penalty > 0, "above 0")
        for name in ("presence_penalty", "frequency_penalty"):
            self._require(name, abs(getattr(self, name)) <= 2, "from -2 to 2")
        for name in ("num_return_sequences", "num_beams"):
            self._require(name, 1 <= getattr(self, name) <= MAX_SEQUENCES, f"from 1 to {MAX_SEQUENCES}")
        if self.do_sample:
            self._require("temperature", self.temperature > 0, "above 0 with do_sample")
            self._require("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
            self._require("min_p", 0 <= self.min_p < 1, "at least 0 and below 1")
        elif not self.is_beam_search():
            self._require("num_return_sequences", self.num_return_sequences == 1, "1 without do_sample or num_beams")

    def _validate_beams(self) -> None:
        if not self.is_beam_search():
            for name in ("num_beam_groups", "diversity_penalty", "no_repeat_ngram_size"):
                require(getattr(self, name) == self._defaults[name], f"{name} needs beam search; set num_beams above 1")
            return
        for name in ("do_sample", "repetition_penalty", "presence_penalty", "frequency_penalty"):
            self._require(name, getattr(self, name) == self._defaults[name], f"{self._defaults[name]} with beam search")
        beams, groups = self.num_beams, self.num_beam_groups
        self._require("num_return_sequences", self.num_return_sequences <= beams, f"at most num_beams ({beams})")
        self._require("num_beam_groups", groups and beams % groups == 0, f"a divisor of num_beams ({beams})")
        rule = "non-zero with several beam groups" if groups > 1 else "0 with one beam group"
        self._require("diversity_penalty", bool(self.diversity_penalty) == (groups > 1), rule)
        self._require("no_repeat_ngram_size", self.no_repeat_ngram_size, "above 0")

    def _validate_drafting(self) -> None:
        threshold = self.assistant_confidence_threshold
        self._require("assistant_confidence_threshold", 0 <= threshold <= 1, "from 0 to 1")
        require(
            not (threshold and self.num_assistant_tokens),
            "set num_assistant_tokens or assistant_confidence_threshold, not both",
        )
        require(self.num_assistant_tokens or not self.max_ngram_size, "max_ngram_size needs num_assistant_tokens")
        require(
            not self.is_assisting_generation() or self.num_beams == self.num_return_sequences == 1,
            "num_assistant_tokens and assistant_confidence_threshold need one sequence and no beam search",
        )
