"""Whatever a file holds, reading it gives sound tensors or a one-line ModelError.

For a longer, coverage-guided search: pip install atheris, then
`python -m tests.formats.test_fuzz gguf -max_total_time=60` (or `safetensors`).
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from relume.formats.files import ModelFile
from relume.formats.gguf import read_gguf
from relume.formats.gguf_header import StringArray
from relume.formats.safetensors import read_safetensors
from relume.types.errors import ModelError
from tests.support.gguf_files import write_gguf

READERS = {"gguf": read_gguf, "safetensors": lambda shards: read_safetensors(shards, {})}
EXTREMES = [value.to_bytes(8, "little") for value in (0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)]
PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from([*EXTREMES, b"-", b"9", b"[", b'"', b"null", b"1e9"])


def sound_files(folder):
    tensors = {"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float16)}
    keys = {"words": ["a", "bc"], "deep": [[1], [2]], "x": 0.5, "split.count": 1}
    path = write_gguf(folder / "sound.gguf", keys, tensors | {"q": (np.ones((1, 18), np.uint8), 2)}, alignment=8)
    return {"gguf": path.read_bytes(), "safetensors": save(tensors | {"ids": np.arange(2)})}


def check(kind, content):
    try:
        checkpoint = READERS[kind]([ModelFile("fuzzed", content)])
    except ModelError as error:
        assert "\n" not in str(error) and len(str(error)) < 500
        return
    for value in checkpoint.metadata.values():
        assert not isinstance(value, StringArray) or len(list(value)) == len(value)
    for tensor in checkpoint.tensors.values():
        assert tensor.data.size * tensor.type.block_values == math.prod(tensor.shape) * tensor.type.block_bytes
    assert sum(tensor.data.size for tensor in checkpoint.tensors.values()) <= len(content)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return sound_files(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("kind", READERS)
@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(edits=st.lists(st.tuples(st.integers(0, 400), PATCHES), min_size=1, max_size=3))
def test_a_patched_file_is_read_or_refused(files, kind, edits):
    content = bytearray(files[kind])
    for position, patch in edits:
        start = position % len(content)
        content[start : start + len(patch)] = patch
    check(kind, bytes(content))


if __name__ == "__main__":
    import atheris

    kind = sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "seed").write_bytes(sound_files(Path(corpus))[kind])
        for name, module in list(sys.modules.items()):
            if name.startswith("relume.formats."):
                owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
                for function in (value for owner in owners for value in vars(owner).values()):
                    if hasattr(function, "__code__") and function.__code__.co_filename == module.__file__:
                        atheris.instrument_func(function)
        atheris.Setup([*sys.argv, corpus], lambda content: check(kind, content))
        atheris.Fuzz()
