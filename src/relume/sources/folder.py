"""Choose a model's files from a folder, on disk or on the hub, and fetch none of its weights."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from relume.formats.checkpoint import Kind
from relume.formats.files import ModelFile, quoted
from relume.sources import gguf_names
from relume.sources.gguf_names import first_shards, listed, shard_names
from relume.sources.source import EXPORTED_PARTS, Files, exported_parts, read_json
from relume.types.errors import ModelError

log = logging.getLogger("relume")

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
# Those of sentence-transformers. Each of its modules has a numbered folder.
_SENTENCE_FILES = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json|\d+_\w+/config\.json|\d+_Dense/model\.safetensors"
)
_OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_TEXT_GRAPH = "openvino_model.xml"
EXPORTED_GRAPHS = frozenset({_TEXT_GRAPH, "openvino_language_model.xml"})  # an export has one of these
_INDEX = "model.safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")

Names = dict[str, str]  # by role, as `Source.files`


class Choice(NamedTuple):
    """The files of one model. Its weights come last, so that an interrupted download never looks complete."""

    kind: Kind
    names: Names


@dataclass(frozen=True)
class Folder:
    """`label` is for people. `fetch` turns one of `names`, which are relative paths, into a file on disk.

    `held` are those that need no download.
    """

    label: str
    names: Collection[str]
    fetch: Callable[[str], Path]
    held: Collection[str] = ()

    @classmethod
    def on_disk(cls, path: Path, label: str) -> "Folder":
        files = [
            *path.iterdir(),
            *path.glob(f"{NAMED_TEMPLATES}*"),
            *path.glob("[0-9]*_*/config.json"),
            *path.glob("[0-9]*_Dense/model.safetensors"),
        ]
        return cls(label, {file.relative_to(path).as_posix() for file in files if file.is_file()}, path.joinpath)

    def under(self, prefix: str) -> "Folder":
        """A subfolder, whose path ends with a slash."""

        def inside(names: Collection[str]) -> set[str]:
            return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

        label = f"{self.label}:{prefix}" if prefix else self.label
        return Folder(label, inside(self.names), lambda name: self.fetch(prefix + name), inside(self.held))

    def fetch_all(self, names: Names) -> Files:
        return {role: self.fetch(name) for role, name in names.items()}


def choose_model(folder: Folder, tag: str | None = None, weights: bool = True) -> Choice:
    """`tag` is a `HubName`'s. Without `weights`, only the tokenizer is wanted."""
    if tag is not None:
        if tag.endswith(("/", ".safetensors")):
            return _choose_by_place(folder, tag, weights)
        return gguf_choice(folder, _choose_gguf(folder, tag))
    if not weights and _has_best_tokenizer(folder):
        return Choice("safetensors", settings_in(folder))
    for kind, find in FINDERS.items():
        if names := find(folder, weights):
            if weights:
                _mind_adapter(folder, kind)
            return Choice(kind, names)
    raise _no_model(folder, weights)


def default_gguf(folder: Folder, weights: bool) -> str | None:
    """The file to take where `choose_model` with no tag would find several GGUFs, and nothing better."""
    if (_safetensors_models(folder) and "config.json" in folder.names) or (not weights and _has_best_tokenizer(folder)):
        return None
    return gguf_names.default_among(first_shards(folder.names), folder.names, folder.held)


def choose_tower(folder: Folder, model: str) -> Choice:
    """The mmproj file for the GGUF that is called `model`."""
    files = first_shards(folder.names)
    towers = list(filter(gguf_names.is_tower, files))
    if not (own := gguf_names.towers_for(model, towers, gguf_names.models_among(files))):
        others = f"only those of other models ({listed(towers)})" if towers else "none"
        raise ModelError(f"{folder.label} has {others}")
    if not (best := gguf_names.one_of_copies(own, folder.names, folder.held)):
        raise ModelError(f"{folder.label} has several that may be of other models ({listed(own)})")
    return gguf_choice(folder, best)


def choose_head(folder: Folder, model: str) -> Choice:
    """The file with the draft head of the GGUF that is called `model`."""
    if not (best := gguf_names.head_for(model, first_shards(folder.names), folder.held)):
        raise ModelError(f"{folder.label} has no mtp-*.gguf that is named after {quoted(model)}")
    return gguf_choice(folder, best)


def _choose_by_place(folder: Folder, path: str, weights: bool) -> Choice:
    """The model in a subfolder, or the one that a safetensors file is part of."""
    file = path.rpartition("/")[2]
    prefix = path.removesuffix(file)
    inner = folder.under(prefix)
    if not inner.names or (file and file not in inner.names):
        raise ModelError(f"{folder.label} has no {'file' if file else 'folder'} {quoted(path)}; check the spelling")
    if not file:
        kind, names = choose_model(inner, None, weights)
    elif not (found := _find_safetensors(inner, weights)):
        raise _no_model(inner, weights)
    elif weights and file not in found.values():
        raise ModelError(f"{quoted(path)} is not among the model's weights in {folder.label}; name just the repository")
    else:
        kind, names = "safetensors", found
    return Choice(kind, {role: prefix + name for role, name in names.items()})


def _find_safetensors(folder: Folder, weights: bool) -> Names | None:
    if not _safetensors_models(folder) or "config.json" not in folder.names:
        return None
    _refuse_quantised(folder)
    return settings_in(folder) | _weights(folder, _safetensors_shards(folder) if weights else [])


def _find_gguf(folder: Folder, weights: bool) -> Names | None:
    """The tokenizer is in the weights' file, so that is chosen in any case."""
    return gguf_choice(folder, _choose_gguf(folder, None)).names if first_shards(folder.names) else None


def _find_export(folder: Folder, weights: bool) -> Names | None:
    if EXPORTED_GRAPHS.isdisjoint(folder.names) or "config.json" not in folder.names:
        return None
    graphs = _graphs(folder) if weights else {}
    names = {f"graph.{index}": name for index, name in graphs.items()}
    names |= {f"weights.{index}": name.removesuffix(".xml") + ".bin" for index, name in graphs.items()}
    if missing := [name for name in names.values() if name not in folder.names]:
        raise ModelError(f"{folder.label} lacks {listed(missing)}; download what is missing into the same folder")
    return settings_in(folder) | names


def _graphs(folder: Folder) -> dict[int, str]:
    """By the number in their roles."""
    if _TEXT_GRAPH in folder.names:
        return {0: _TEXT_GRAPH}
    config = read_json(ModelFile.map(folder.fetch("config.json")))
    return {EXPORTED_PARTS.index(part): f"openvino_{part}_model.xml" for part in exported_parts(config)}


# Of the formats that a folder holds, the first is taken.
FINDERS: dict[Kind, Callable[[Folder, bool], Names | None]] = {
    "safetensors": _find_safetensors,
    "gguf": _find_gguf,
    "openvino": _find_export,
}


def _has_best_tokenizer(folder: Folder) -> bool:
    """A GGUF's tokenizer is more complete than older files beside it."""
    return "tokenizer.json" in folder.names if first_shards(folder.names) else has_tokenizer(folder.names)


def has_tokenizer(names: Collection[str]) -> bool:
    return "tokenizer.json" in names or "tokenizer.model" in names or ("vocab.json" in names and "merges.txt" in names)


def gguf_choice(folder: Folder, any_shard: str) -> Choice:
    return Choice("gguf", _weights(folder, shard_names(any_shard)))


def _choose_gguf(folder: Folder, tag: str | None) -> str:
    if tag and tag in folder.names:
        return tag
    files = first_shards(folder.names)
    found = gguf_names.matching(files, tag)
    if best := gguf_names.one_of_copies(found, folder.names, folder.held):
        return best
    if found:
        example = gguf_names.shortest_tag(min(found, key=lambda name: ("Q4_K_M" not in name.upper(), len(name))), files)
        raise ModelError(
            f"{folder.label} holds several GGUF models ({listed(found)}); "
            f"choose one by its path or, on the hub, as in owner/name:{example}"
        )
    if models := gguf_names.models_among(files):
        alike = [name for name in gguf_names.with_word(files, tag or "") if not gguf_names.is_tower(name)]
        passed_over = f" but what seem to be drafters ({listed(alike, 5)}), which run by their paths" if alike else ""
        raise ModelError(f"{folder.label} has no GGUF file for {tag!r}{passed_over}; choose one of {listed(models)}")
    raise ModelError(f"{folder.label} has no GGUF models; drop ':{tag}', or name a repository that has them")


def _safetensors_models(folder: Folder) -> list[str]:
    return [name for name in first_shards(folder.names, ".safetensors") if not name.endswith(ADAPTER_FILES)]


def _safetensors_shards(folder: Folder) -> list[str]:
    if "model.safetensors" in folder.names:
        return ["model.safetensors"]
    if _INDEX in folder.names:
        index = ModelFile.map(folder.fetch(_INDEX))
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict) or not homes or not all(isinstance(name, str) for name in homes.values()):
            raise index.damaged("it has no valid weight_map")
        return sorted(set(homes.values()))
    models = _safetensors_models(folder)
    if len(models) > 1:
        raise ModelError(f"{folder.label} holds {listed(models)} but no {_INDEX} to choose among them; add that file")
    return shard_names(models[0])


def settings_in(folder: Folder) -> Names:
    templates = sorted(name for name in folder.names if name.startswith(NAMED_TEMPLATES) and name.endswith(".jinja"))
    older = () if "tokenizer.json" in folder.names else _OLDER_TOKENIZER_FILES
    modules = sorted(filter(_SENTENCE_FILES.fullmatch, folder.names)) if "modules.json" in folder.names else []
    return {name: name for name in (*SETTINGS_FILES, *older, *templates, *modules) if name in folder.names}


def _weights(folder: Folder, shards: list[str]) -> Names:
    if missing := [name for name in shards if name not in folder.names]:
        raise ModelError(
            f"{folder.label} lacks {len(missing)} of the model's {len(shards)} shards ({listed(missing)}); "
            "download what is missing into the same folder"
        )
    return {f"weights.{index}": name for index, name in enumerate(shards)}


def _has_adapter(folder: Folder) -> bool:
    return any(name in folder.names for name in ADAPTER_FILES)


def _mind_adapter(folder: Folder, kind: Kind) -> None:
    """transformers would apply it to safetensors. A GGUF beside one is mostly the merged model."""
    if not _has_adapter(folder):
        return
    if kind == "safetensors":
        raise ModelError(
            f"{folder.label} holds a PEFT adapter beside the weights, and may mean them with it or without; move "
            "the adapter_* files to a folder of their own, and give that as an adapter (--lora) if it is wanted "
            f"(on the hub, name the weights: owner/name:{_safetensors_shards(folder)[0]})"
        )
    log.warning("%s also holds a PEFT adapter, which is not applied: the model runs as it is.", folder.label)


def _refuse_quantised(folder: Folder) -> None:
    from relume.formats.quantized import read_quantization

    config = read_json(ModelFile.map(folder.fetch("config.json")))
    if "quantize_config.json" in folder.names:  # early GPTQ models say so nowhere else
        config = {"quantization_config": {"quant_method": "gptq"}} | config
    read_quantization(config, folder.label)


def _no_model(folder: Folder, weights: bool) -> ModelError:
    if weights and not EXPORTED_GRAPHS.isdisjoint(folder.names):
        fault = "has an exported OpenVINO model but no config.json; copy that file from the original model"
    elif weights and any(re.fullmatch(r"openvino_\w*model\.xml", name) for name in folder.names):
        fault = "is an exported OpenVINO model of a kind that Relume does not read; use the original model"
    elif not weights:
        fault = "has no tokenizer.json or GGUF file; give a folder that has one"
    elif _has_adapter(folder):
        fault = "is an adapter, not a whole model; run its base model, with this as an adapter (--lora)"
    elif _safetensors_models(folder):
        fault = "has safetensors weights but no config.json; download that file into the same folder"
    elif any(re.fullmatch(r"pytorch_model.*\.bin|.*\.(pt|pth|ckpt)", name) for name in folder.names):
        fault = (
            "has only pickled PyTorch weights, which can run code when read; "
            "use a GGUF of the model, or save it as safetensors with transformers' save_pretrained()"
        )
    else:
        fault = "has no .gguf or .safetensors file; give a GGUF file or the folder of a Hugging Face model"
    return ModelError(f"{folder.label} {fault}")
