"""`relume models`: what Relume runs, and the models on this machine. It uses no network."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator
from typing import Annotated

from typer import Option

from relume.cli.options import CacheDir, cache_folder
from relume.cli.terminal import show_answer
from relume.loading.options import format_size

_WIDTH, _INDENT = 100, 26


def models(
    names: Annotated[bool, Option("--names", help="Only the names of the models on this machine, one a line.")] = False,
    cache_dir: CacheDir = None,
) -> None:
    """List the families, tensor types and formats that run, and the models on this machine."""
    from relume.loading.inventory import take_inventory

    inventory = take_inventory(cache_folder(cache_dir))
    if names:
        show_answer("".join(f"{model.name}\n" for model in inventory.models))
        return
    for label, items in _supported():
        first = f"{label + ':':{_INDENT}}"
        print(
            textwrap.fill(
                ", ".join(items), _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT, break_on_hyphens=False
            )
        )
    print("\nOn this machine:" if inventory.models else "\nNo model is in the hub's cache or in the model cache yet.")
    rows = [(format_size(each.size), each.architecture, shlex.quote(each.name)) for each in inventory.models]
    widest = max((len(architecture) for _, architecture, _ in rows), default=0)
    for size, architecture, name in rows:
        show_answer(f"{size:>10}  {architecture:{widest}}  {name}\n")
    if inventory.unusable:
        print(f"Left out, as incomplete, moved or of another architecture: {inventory.unusable}.")


def _supported() -> Iterator[tuple[str, Iterable[str]]]:
    """From the tables that loading itself goes by."""
    from relume.formats import quantized
    from relume.formats.tensors import TensorType
    from relume.models import encoders, families, multimodal
    from relume.models.towers import families as towers
    from relume.sources.source import FORMATS

    yield "Formats", FORMATS
    yield "Safetensors (model_type)", sorted({*families.HF_FAMILIES, *multimodal.DECODERS})
    yield "  with pictures", sorted(towers.HF_FAMILIES)
    yield "GGUF (architecture)", sorted(families.GGUF_FAMILIES)
    yield "  mmproj (projector)", sorted(towers.GGUF_FAMILIES)
    yield "OpenVINO exports", sorted({*families.EXPORTED, *families.EXPORTED_FOR_TEXT})
    yield "  with pictures", sorted(families.EXPORTED_WITH_TOWERS)
    yield "Embedders and rerankers", sorted(encoders.HF_ENCODERS)
    yield "  in GGUF", sorted(encoders.GGUF_ENCODERS)
    yield "  exported", encoders.EXPORTED_ENCODERS
    yield "Tensor types", (each.name for each in TensorType)
    yield "  quantised safetensors", (method.upper() for method in quantized.METHODS)
