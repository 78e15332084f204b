"""Choose a model's files from a folder, on disk or on the hub, and fetch no others."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from relume.formats.checkpoint import Kind
from relume.formats.files import ModelFile, quoted
from relume.formats.quantized import read_quantization
from relume.sources.source import Files, Source, read_json
from relume.types.errors import ModelError

NAMED_TEMPLATES = "additional_chat_templates/"
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
_OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)", re.ASCII)


@dataclass(frozen=True)
class Folder:
    """`label` is for people. `fetch` turns one of `names`, which are relative paths, into a file on disk."""

    label: str
    names: Collection[str]
    fetch: Callable[[str], Path]

    @classmethod
    def on_disk(cls, path: Path, label: str, nested: bool = False) -> "Folder":
        files = path.rglob("*") if nested else [*path.iterdir(), *path.glob(f"{NAMED_TEMPLATES}*")]
        return cls(label, {file.relative_to(path).as_posix() for file in files if file.is_file()}, path.joinpath)


def choose_model(folder: Folder, name: str, tag: str | None = None, weights: bool = True) -> Source:
    """`tag` picks one of several GGUFs. Without `weights`, only the tokenizer is wanted."""
    if tag is not None:
        return gguf_source(folder, _choose_gguf(folder, tag), name)
    if not weights and _has_best_tokenizer(folder):
        return Source(name, "safetensors", _fetch_settings(folder))
    for kind, find in FINDERS.items():
        if files := find(folder, weights):
            return Source(name, kind, files)
    raise _no_model(folder, weights)


def _find_safetensors(folder: Folder, weights: bool) -> Files | None:
    if not _models(folder, ".safetensors") or "config.json" not in folder.names:
        return None
    _refuse_quantised(folder)
    settings = _fetch_settings(folder)  # first, so that an interrupted download never looks complete
    return settings | _fetch_weights(folder, _safetensors_shards(folder) if weights else [])


def _find_gguf(folder: Folder, weights: bool) -> Files | None:
    """The tokenizer is in the weights' file, so that is fetched in any case."""
    return _fetch_weights(folder, shard_names(_choose_gguf(folder, None))) if _models(folder, ".gguf") else None


# Of the formats that a folder holds, the first is taken.
FINDERS: dict[Kind, Callable[[Folder, bool], Files | None]] = {"safetensors": _find_safetensors, "gguf": _find_gguf}


def _has_best_tokenizer(folder: Folder) -> bool:
    """A GGUF's tokenizer is more complete than older files beside it."""
    return "tokenizer.json" in folder.names if _models(folder, ".gguf") else has_tokenizer(folder.names)


def has_tokenizer(names: Collection[str]) -> bool:
    return "tokenizer.json" in names or "tokenizer.model" in names or ("vocab.json" in names and "merges.txt" in names)


def gguf_source(folder: Folder, any_shard: str, name: str) -> Source:
    return Source(name, "gguf", _fetch_weights(folder, shard_names(any_shard)))


def shard_names(name: str) -> list[str]:
    """The files of the split that `name` belongs to, in order: itself alone if it is not named like a shard."""
    match = _SHARD.fullmatch(name)
    if not match or int(match["count"]) == 0:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def _models(folder: Folder, suffix: str) -> list[str]:
    """The first file of each model. Names like "._x.gguf" are what macOS leaves beside a file that it copies."""
    names = (name for name in folder.names if name.lower().endswith(suffix))
    return sorted({shard_names(name)[0] for name in names if not PurePosixPath(name).name.startswith(".")})


def _choose_gguf(folder: Folder, tag: str | None) -> str:
    files = _models(folder, ".gguf")
    models = [name for name in files if not re.search(r"mmproj|(^|/)imatrix[^/]*$", name.lower())]
    if tag is None:
        chosen = models or files
    elif tag in folder.names:
        chosen = [tag]
    else:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
        chosen = [name for name in (files if "mmproj" in tag.lower() else models) if word.search(name)]
    if len(chosen) == 1:
        return chosen[0]
    if chosen:
        raise ModelError(
            f"{folder.label} holds several GGUF models ({_listed(chosen)}); "
            "choose one by its path or, on the hub, as owner/name:Q4_K_M or owner/name:FILE"
        )
    if models:
        raise ModelError(f"{folder.label} has no GGUF file for {tag!r}; choose one of {_listed(models)}")
    raise ModelError(f"{folder.label} has no GGUF models; drop ':{tag}', or name a repository that has them")


def _safetensors_shards(folder: Folder) -> list[str]:
    if "model.safetensors" in folder.names:
        return ["model.safetensors"]
    if _INDEX in folder.names:
        index = ModelFile.map(folder.fetch(_INDEX))
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict) or not homes or not all(isinstance(name, str) for name in homes.values()):
            raise index.damaged("it has no valid weight_map")
        return sorted(set(homes.values()))
    models = _models(folder, ".safetensors")
    if len(models) > 1:
        raise ModelError(f"{folder.label} holds {_listed(models)} but no {_INDEX} to choose among them; add that file")
    return shard_names(models[0])


def _fetch_settings(folder: Folder) -> Files:
    templates = sorted(name for name in folder.names if name.startswith(NAMED_TEMPLATES) and name.endswith(".jinja"))
    older = () if "tokenizer.json" in folder.names else _OLDER_TOKENIZER_FILES
    return {name: folder.fetch(name) for name in (*SETTINGS_FILES, *older, *templates) if name in folder.names}


def _fetch_weights(folder: Folder, shards: list[str]) -> Files:
    if missing := [name for name in shards if name not in folder.names]:
        raise ModelError(
            f"{folder.label} lacks {len(missing)} of the model's {len(shards)} shards ({_listed(missing)}); "
            "download what is missing into the same folder"
        )
    return {f"weights.{index}": folder.fetch(name) for index, name in enumerate(shards)}


def _refuse_quantised(folder: Folder) -> None:
    config = read_json(ModelFile.map(folder.fetch("config.json")))
    if "quantize_config.json" in folder.names:  # early GPTQ models say so nowhere else
        config = {"quantization_config": {"quant_method": "gptq"}} | config
    read_quantization(config, folder.label)


def _no_model(folder: Folder, weights: bool) -> ModelError:
    if any(re.fullmatch(r"openvino_\w*model\.xml", name) for name in folder.names):
        fault = "is an exported OpenVINO model, which Relume does not read; use the original model or a GGUF of it"
    elif not weights:
        fault = "has no tokenizer.json or GGUF file; give a folder that has one"
    elif "adapter_config.json" in folder.names:
        fault = "is an adapter, not a whole model; merge it into its base model with PEFT's merge_and_unload()"
    elif _models(folder, ".safetensors"):
        fault = "has safetensors weights but no config.json; download that file into the same folder"
    elif any(re.fullmatch(r"pytorch_model.*\.bin|.*\.(pt|pth|ckpt)", name) for name in folder.names):
        fault = (
            "has only pickled PyTorch weights, which can run code when read; "
            "use a GGUF of the model, or save it as safetensors with transformers' save_pretrained()"
        )
    else:
        fault = "has no .gguf or .safetensors file; give a GGUF file or the folder of a Hugging Face model"
    return ModelError(f"{folder.label} {fault}")


def _listed(names: Iterable[str], most: int = 30) -> str:
    shown = [quoted(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
