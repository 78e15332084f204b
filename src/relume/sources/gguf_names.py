"""What publishers say by the names of GGUF files: which are models, copies, drafters and towers, and of what."""

import re
from collections.abc import Collection, Iterable

from relume.formats.files import quoted

Words = frozenset[str]

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)", re.ASCII)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])((ud|i1)-)?((i|t|p|pt)?q\d(_[a-z0-9]+)*|(bf|fp?)(8|16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_DRAFTERS = "mtp|dflash|dspark|eagle3"
_DRAFTER_WORD = re.compile(rf"(?<![a-z0-9])({_DRAFTERS}|draft|drafter)(?![a-z])", re.IGNORECASE)
_DRAFTER_PREFIX = re.compile(rf"(^|/)({_DRAFTERS})[-_.][^/]*$", re.IGNORECASE)
_DRAFTER_FOLDER = re.compile(rf"(^|/)({_DRAFTERS}|drafts?|drafters?)/", re.IGNORECASE)
_HEAD = re.compile(r"(^|/)mtp([-_.][^/]*$|/)", re.IGNORECASE)  # "MTP" elsewhere in a name may be a whole model's
_FILLERS = frozenset(("", "gguf", "split", "model", "ggml", "mmproj"))
_USUAL_TYPE = "Q4_K_M"  # what llama.cpp and Ollama take too
# The best first. F16 is as small as BF16 and rounds less, and a tower is too small for quantising to be worth its loss.
_TOWER_TYPES = ("F16", "FP16", "BF16", "F32", "FP32", "Q8_0")


def shard_names(name: str) -> list[str]:
    """The files of the split that `name` belongs to, in order: itself alone if it is not named like a shard."""
    match = _SHARD.fullmatch(name)
    if not match or int(match["count"]) == 0:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def first_shards(names: Iterable[str], suffix: str = ".gguf") -> list[str]:
    """The first file of each model. Names like "._x.gguf" are what macOS leaves beside a file that it copies."""
    kept = (name for name in names if name.lower().endswith(suffix) and not name.rpartition("/")[2].startswith("."))
    return sorted({shard_names(name)[0] for name in kept})


def quantization(name: str) -> str | None:
    """As the name spells it, with its maker's prefix: "UD-Q4_K_XL"."""
    found = [match[0] for match in _QUANTIZATION.finditer(name)]
    return found[-1] if found else None


def is_tower(name: str) -> bool:
    return "mmproj" in name.lower()


def models_among(files: Iterable[str]) -> list[str]:
    """A whole model may have "MTP" in its name too, so that marks a drafter only beside files without it."""
    candidates = [name for name in files if not is_tower(name) and not _is_importance_matrix(name)]
    least = min(map(_drafter_marks, candidates), default=0)
    return [name for name in candidates if _drafter_marks(name) == least]


def matching(files: list[str], tag: str | None) -> list[str]:
    """The files that a tag may mean. Towers and drafters answer only to a tag that names their kind."""
    if tag is None:
        return models_among(files) or files
    names_a_kind = is_tower(tag) or _DRAFTER_WORD.search(tag)
    eligible = [name for name in files if is_tower(name) == is_tower(tag)] if names_a_kind else models_among(files)
    found = with_word(eligible, tag)
    doubtful = [name for name in with_word(files, tag) if _drafter_marks(name) == 1 and not is_tower(name)]
    if not found and len(doubtful) == 1:  # it may be a whole model; if not, its header will tell
        return doubtful
    plain = [name for name in found if is_plainly(name, tag)]
    return [name for name in plain if not any(_is_variant(name, other) for other in plain)] or found


def default_among(files: list[str], listed: Collection[str], held: Collection[str]) -> str | None:
    """For a name without a tag, if that leaves a choice."""
    models = models_among(files)
    return None if one_of_copies(models, listed, held) else one_of_copies(matching(models, _USUAL_TYPE), listed, held)


def with_word(names: Iterable[str], tag: str) -> list[str]:
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return [name for name in names if word.search(name)]


def stem(name: str) -> str:
    """In lower case, without the suffix or a shard's number."""
    return (match["stem"] if (match := _SHARD.fullmatch(name)) else name).lower().removesuffix(".gguf")


def is_plainly(name: str, tag: str) -> bool:
    """Whether a model's file has just this quantisation: "Q4_K_M" is not plainly "UD-Q4_K_M"."""
    return (quantization(name) or "").lower() == tag.lower() and not _drafter_marks(name)


def one_of_copies(files: list[str], listed: Collection[str], held: Collection[str]) -> str | None:
    """The best of files that are all one model, whole and split, or one tower in several types; else None.

    One that is `held` on disk spares a download, and one whose shards are not all `listed` is of no use.
    """
    towers = all(map(is_tower, files))
    if len({subject(name) if towers else (_words(name), _drafter_marks(name)) for name in files}) != 1:
        return None

    def rank(name: str) -> tuple[bool, bool, int, int, str]:
        shards, stored_as = shard_names(name), (quantization(name) or "").upper()
        precision = _TOWER_TYPES.index(stored_as) if towers and stored_as in _TOWER_TYPES else len(_TOWER_TYPES)
        lacks = [any(shard not in names for shard in shards) for names in (held, listed)]
        return lacks[0], lacks[1], precision, len(shards), name

    return min(files, key=rank)


def towers_for(model: str, towers: Iterable[str], models: Iterable[str]) -> list[str]:
    """Those that are named most fully after `model`, or else all that are not named after another of `models`."""
    own, others = subject(model), [subject(name) for name in models]
    subjects = {tower: subject(tower) for tower in towers}
    if fullest := max((len(words) for words in subjects.values() if words <= own), default=0):
        return [tower for tower, words in subjects.items() if words <= own and len(words) == fullest]
    return [tower for tower, words in subjects.items() if not (words and any(words <= other for other in others))]


def head_for(model: str, files: list[str], held: Collection[str]) -> str | None:
    """The file with a draft head that is named most fully after `model`, and by no word that `model` lacks."""
    own, models = subject(model), models_among(files)
    subjects = {name: subject(name) - {"mtp"} for name in files if _HEAD.search(name) and name not in models}
    others = {subject(name) for name in models} - {own}

    def rank(name: str) -> tuple[int, bool, bool, bool, str]:
        """Floats make a draft slower, and hardly better."""
        stored_as = (quantization(name) or "").upper()
        return -len(subjects[name]), name not in held, stored_as != "Q8_0", stored_as in _TOWER_TYPES, name

    named = (name for name, words in subjects.items() if words <= own and (words or not others))
    return min((name for name in named if name != model and not is_tower(name)), key=rank, default=None)


def subject(name: str) -> Words:
    """The words that say which model a file is of, in any type. A name like "mmproj-F16.gguf" has none."""
    return _words(_QUANTIZATION.sub("", name))


def shortest_tag(name: str, files: list[str]) -> str:
    """A tag that means this file among `files`, or else a copy of it."""
    tag = quantization(name)
    found = matching(files, tag) if tag else []
    return tag if tag and name in found and one_of_copies(found, (), ()) else name


def listed(names: Iterable[str], most: int = 30) -> str:
    shown = [quoted(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def _words(name: str) -> Words:
    """Of its folders too, which mostly repeat some of the file's. A point within a number does not part it."""
    return frozenset(word.strip("_") for word in re.split(r"[-/ ]|\.(?!\d)|(?<=mmproj)_", stem(name))) - _FILLERS


def _is_variant(name: str, of: str) -> bool:
    """As "m-Q4_K_M-hip-optimized.gguf" is of "m-Q4_K_M.gguf"."""
    return stem(name).startswith(stem(of)) and _words(name) > _words(of)


def _drafter_marks(name: str) -> int:
    """How surely a name is a drafter's, from 0 to 2."""
    return 2 if _DRAFTER_PREFIX.search(name) or _DRAFTER_FOLDER.search(name) else int(bool(_DRAFTER_WORD.search(name)))


def _is_importance_matrix(name: str) -> bool:
    """A model that was quantised with one may say so too, beside its type."""
    file = name.rpartition("/")[2].lower()
    return file.startswith("imatrix") or ("imatrix" in file and not quantization(name))
