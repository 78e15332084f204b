"""An entry outlives the code that wrote it, so what is written may change only together with a version."""

import json

import numpy as np
import pytest
from xxhash import xxh3_64

from relume.backends.devices import open_backend
from relume.formats.codebooks import CODEBOOKS
from relume.formats.tensors import GGUF_TYPES, TensorType
from relume.loading.loader import Loader
from relume.loading.model import load_decoder
from relume.loading.options import LoadOptions
from relume.loading.placement import CONVERTER_VERSION
from relume.sources.resolve import resolve
from relume.text.spec import SPEC_VERSION
from relume.text.vocabulary_index import build_index
from tests.support.loading import PlainBackend, entry_folders
from tests.support.tiny_models import tiny_model

# Add lines for a new version. Change a line only if this test's own inputs have changed.
ENTRIES = {
    1: "683ad697b01a6ec4",
    2: "f5b6fb95c56d6d48",
    3: "f5b6fb95c56d6d48",
    4: "b0df4f45a02c2886",
    5: "334addc85732c5d1",
    6: "e6193780c88c1b69",
    7: "e6193780c88c1b69",
}
TOKENIZERS = {1: "711d66bf848841ff", 2: "67212aead481f80d", 4: "0a3d526f232c5cc6"}
PACKINGS = {"cpu-1": "fa873dfbde31ea70", "cpu-2": "78d296831b24ce74"}
CODEBOOK_PACKINGS = {"cpu-2": "849dc37313551571"}
ZERO_POINT_PACKINGS = {"cpu-2": "9fc95d11c5e8134c"}
SMALL_GROUP_PACKINGS = {"cpu-2": "92a84c8ef0608d29"}

FAMILIES = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "smollm3",
    "gpt2",
]


def pattern(count):
    """Bytes that look random, and are the same with any NumPy."""
    return (np.arange(count, dtype=np.uint64) ** 2 * 2654435761 >> 13).astype(np.uint8)


def written_entry(folder, family, kind, quantize=None):
    model = tiny_model(family)
    for index, (name, values) in enumerate(model.tensors.items()):
        model.tensors[name] = pattern(values.size + index)[index:].reshape(values.shape) / np.float32(128) - 1
    path = model.save_gguf(folder / "model.gguf", "F16") if kind == "gguf" else model.save(folder / "model")
    cache = folder / f"{family}-{kind}-{quantize}"
    load_decoder(Loader(LoadOptions(cache_dir=cache, quantize=quantize, threads=1)), resolve(path), PlainBackend())
    [entry] = entry_folders(cache)
    # Rope frequencies come from `pow`, whose last bits differ between platforms.
    text = (entry / "manifest.json").read_text()
    return entry, json.loads(text, parse_float=lambda number: f"{float(number):.4g}")["record"]


def test_entries_change_only_with_the_converters_version(tmp_path):
    digest = xxh3_64()
    cases = [(family, kind) for family in FAMILIES for kind in ("gguf", "safetensors")]
    for case in [*cases, ("mixtral", "gguf", "q4_0"), ("gpt2", "safetensors", "q8_0")]:
        entry, manifest = written_entry(tmp_path, *case)
        weights = bytearray((entry / "weights.bin").read_bytes())
        for name, (start, shape) in manifest["layout"]["vectors"].items():
            if name.endswith("frequencies"):
                values = np.frombuffer(weights, np.float32, shape[0], start)
                values[:] = values.astype(np.float16)
        digest.update(json.dumps([sorted(manifest), manifest["details"], manifest["layout"]]).encode() + weights)
    assert ENTRIES.get(CONVERTER_VERSION) == digest.hexdigest(), "raise CONVERTER_VERSION and add a line for it"


def test_stored_tokenizers_change_only_with_their_version(tmp_path):
    digest = xxh3_64()
    for kind in ("gguf", "safetensors"):
        entry, manifest = written_entry(tmp_path, "llama", kind)
        definition = json.loads((entry / "tokenizer.json").read_bytes())
        del definition["model"]["vocab"], definition["model"]["merges"]  # trained by the tokenizers library
        digest.update(json.dumps([definition, manifest["tokenizer"]], sort_keys=True).encode())
    model = {"vocab": {"a": 0, "é": 1, "aé": 2}, "merges": ["a é"]}
    digest.update(build_index({"model": model, "added_tokens": []}))
    assert TOKENIZERS.get(SPEC_VERSION) == digest.hexdigest(), "raise SPEC_VERSION and add a line for it"


@pytest.mark.parametrize(
    ("types", "digests"),
    [
        ([kind for kind in GGUF_TYPES if kind not in CODEBOOKS], PACKINGS),
        ([kind for kind in GGUF_TYPES if kind in CODEBOOKS], CODEBOOK_PACKINGS),
        ([kind for kind in TensorType if kind not in (*GGUF_TYPES, TensorType.Q4_Z16)], ZERO_POINT_PACKINGS),
        ([TensorType.Q4_Z16], SMALL_GROUP_PACKINGS),
    ],
)
def test_packing_changes_only_with_the_layouts_name(types, digests):
    backend, digest, rows, columns = open_backend("CPU", 1), xxh3_64(), 37, 512
    for stored_as in types:
        packed = np.zeros(backend.packed_size(stored_as, rows, columns), np.uint8)
        backend.pack(stored_as, pattern(rows * stored_as.row_bytes(columns)).reshape(rows, -1), packed)
        digest.update(packed.data)
    assert digests.get(backend.layout) == digest.hexdigest(), "give the layout a new name and add a line for it"
