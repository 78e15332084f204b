"""What --lora and --lora-model mean."""

import os
import re
from collections.abc import Iterable

from relume.sources.adapter import Adapter
from relume.types.adapters import AdapterConfig
from relume.types.settings import brief, require

_WEIGHTED = re.compile(r"(?P<adapter>.+):(?P<weight>[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)")
_NAME = re.compile(r"\w[\w.:/+-]*", re.ASCII)


def read_adapters(given: Iterable[str]) -> AdapterConfig:
    """Each is ADAPTER or ADAPTER:WEIGHT."""
    config = AdapterConfig()
    for text in given:
        match = None if os.path.lexists(text) else _WEIGHTED.fullmatch(text)
        config.add(Adapter(match["adapter"] if match else text), float(match["weight"]) if match else 1.0)
    return config


def read_named_adapters(given: Iterable[str], shared: AdapterConfig | None) -> dict[str, AdapterConfig]:
    """Each is NAME=ADAPTER[:WEIGHT]. A name gets all that it is given, on top of the `shared` ones."""
    by_name: dict[str, list[str]] = {}
    for text in given:
        name, _, adapter = text.partition("=")
        require(adapter and _NAME.fullmatch(name), f"--lora-model takes NAME=ADAPTER, not {brief(text)}")
        by_name.setdefault(name, []).append(adapter)
    first = shared.get_adapters_and_alphas() if shared else []
    return {name: AdapterConfig(first + read_adapters(own).get_adapters_and_alphas()) for name, own in by_name.items()}
