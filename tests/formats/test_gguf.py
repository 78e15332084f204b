import mmap
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from relume.formats.files import ModelFile
from relume.formats.gguf import read_gguf
from relume.formats.gguf_header import MAX_ARRAY_VALUES
from relume.formats.tensors import GGUF_TYPES, TensorType
from relume.sources.resolve import resolve
from relume.types.errors import ModelError
from tests.support.gguf_files import write_gguf

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


def read(content):
    return read_gguf([ModelFile("test.gguf", content)])


def string(text):
    return struct.pack("<Q", len(text)) + text


def by_hand(keys=(), tensors=(), data=b""):
    """What no writer would produce. A key is (name, type, bytes) and a tensor (name, dimensions, type, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(string(name) + struct.pack("<I", kind) + value for name, kind, value in keys)
    for name, dimensions, kind, offset in tensors:
        header += string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)
    return header + bytes(-len(header) % 32) + data


def test_keys_read_back(tmp_path):
    keys = {"n": -3, "x": 0.5, "on": True, "text": "é\0🙂", "ns": [1, 2], "flags": [True, False], "deep": [[1], [2, 3]]}
    metadata = resolve(write_gguf(tmp_path / "m", keys | {"words": ["a", "", "日本"]})).open().metadata
    assert {key: metadata[key] for key in keys} == keys
    assert (len(metadata["words"]), list(metadata["words"]), metadata["words"][2]) == (3, ["a", "", "日本"], "日本")


@pytest.mark.parametrize(("kind", "code"), list(zip([0, 1, 2, 3, 4, 5, 10, 11, 12], "BbHhIiQqd", strict=True)))
def test_every_number_width(kind, code):
    one = struct.pack(f"<{code}", 100)
    keys = [(b"one", kind, one), (b"two", 9, struct.pack("<IQ", kind, 2) + one * 2)]
    assert read(by_hand(keys)).metadata == {"one": 100, "two": [100, 100]}


@pytest.mark.parametrize("alignment", [None, 1, 8, 4096])
@pytest.mark.parametrize("version", [2, 3])
def test_every_tensor_type_reads_as_the_gguf_package_reads_it(tmp_path, alignment, version):
    rng, tensors = np.random.default_rng(0), {}
    for stored_as in GGUF_TYPES:
        kind = gguf.GGMLQuantizationType[stored_as.name]
        tensors[kind.name] = (rng.integers(0, 256, gguf.quant_shape_to_byte_shape((2, 3, 256), kind), np.uint8), kind)
    path = write_gguf(tmp_path / "m", tensors=tensors, alignment=alignment)
    found = read(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:]).tensors
    assert list(found) == list(tensors)
    for expected in gguf.GGUFReader(path).tensors:
        tensor = found[expected.name]
        assert (tensor.type.name, tensor.shape) == (expected.tensor_type.name, (2, 3, 256))
        assert tensor.data.tobytes() == expected.data.tobytes()


@pytest.mark.parametrize(
    "kind", [kind for kind in gguf.GGMLQuantizationType if kind.name not in TensorType.__members__]
)
def test_other_tensor_types_are_refused_by_name(kind):
    with pytest.raises(ModelError, match=f"'w' as {kind.name}, "):
        read(by_hand(tensors=[(b"w", [256], kind, 0)], data=bytes(4096)))


@pytest.mark.parametrize(
    ("type_id", "name"),
    [(42, "Q2_0"), (43, "F8_E4M3"), (142, "PQ2_0"), (143, "PTQ1_0"), (139, "ik_llama.cpp's IQ4_K"), (999, "unknown")],
)
def test_newer_types_are_named_before_any_size_is_checked(type_id, name):
    """The bytes are those of id 42 with its older groups of 128, and the tensor before has too few."""
    with pytest.raises(ModelError, match=f"'w' as {name}"):
        read(by_hand(tensors=[(b"v", [256], 0, 0), (b"w", [256], type_id, 32)], data=bytes(32 + 2 * 34)))


def test_a_file_cut_anywhere_says_so(tmp_path):
    content = write_gguf(tmp_path / "m", {"words": ["a", "b"], "ns": [1]}, {"w": np.ones(8, np.float32)}).read_bytes()
    for size in range(1, len(content)):
        with pytest.raises(ModelError, match="cut off"):
            read(content[:size])


def test_big_endian_is_named(tmp_path):
    with pytest.raises(ModelError, match="big-endian"):
        resolve(write_gguf(tmp_path / "m", endianess=gguf.GGUFEndian.BIG)).open()


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "GGML format": b"tjgg\3\0\0\0",
    "PyTorch pickle": b"PK\3\4....",
    "give its folder": b"\2\0\0\0\0\0\0\0{}",
    "not a GGUF": b"hello",
    "version 1": b"GGUF\1\0\0\0",
    "615 tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**64 - 1, 0),
    "615 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**64 - 1),
    "its header needs": by_hand([(b"k", 8, struct.pack("<Q", 2**63))]),
    "cut off": by_hand([(b"k", 9, struct.pack("<IQQ", 8, 2, 2**64 - 1))]),
    "array values needs": by_hand([(b"k", 9, struct.pack("<IQ", 4, 2**62))]),
    "over the limit": by_hand([(b"k", 9, struct.pack("<IQ", 0, MAX_ARRAY_VALUES + 1))], data=bytes(1 << 23)),
    "nests arrays": by_hand([(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "value of unknown type 13": by_hand([(b"k", 13, b"\0")]),
    "key 'k' appears twice": by_hand([(b"k", 0, b"\0")] * 2),
    "alignment is 0": by_hand([(b"general.alignment", 4, bytes(4))]),
    "alignment is 'x'": by_hand([(b"general.alignment", 8, string(b"x"))]),
    "5 dimensions": by_hand(tensors=[(b"w", [1] * 5, 0, 0)]),
    "as unknown type 99": by_hand(tensors=[(b"w", [1], 99, 0)]),
    "cannot be Q4_0": by_hand(tensors=[(b"w", [16, 2], 2, 0)], data=bytes(64)),
    "cannot be F32": by_hand(tensors=[(b"w", [2**60, 0], 0, 0)]),
    "'wraps' needs": by_hand(tensors=[(b"wraps", [2**32, 2**32], 0, 0)], data=bytes(64)),
    "'far' needs": by_hand(tensors=[(b"far", [8], 0, 2**64 - 32)], data=bytes(64)),
    "not aligned": by_hand(tensors=[(b"w", [1], 0, 4)], data=bytes(64)),
    "overlaps": by_hand(tensors=[(b"a", [16], 0, 0), (b"b", [8], 0, 32)], data=bytes(64)),
    "tensor 'a' appears twice": by_hand(tensors=[(b"a", [8], 0, 0), (b"a", [8], 0, 32)], data=bytes(64)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_its_own_message(tmp_path, message):
    (tmp_path / "m.gguf").write_bytes(BAD_FILES[message])
    with pytest.raises(ModelError, match=message):
        resolve(tmp_path / "m.gguf").open()


def test_release_keeps_the_data_of_a_file_and_of_bytes(tmp_path):
    values = np.arange(1 << 16, dtype=np.float32)
    path = write_gguf(tmp_path / "m", tensors={"first": MATRIX, "w": values})
    for checkpoint in (resolve(path).open(), resolve(path.read_bytes()).open()):
        data, copy = checkpoint.tensors["w"].data, values.copy()
        for released in (data, data[5:9000], data[:0], copy.view(np.uint8)):
            checkpoint.release(released)
        assert not data.flags.writeable
        assert data.tobytes() == copy.tobytes() == values.tobytes()


@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux's page map")
def test_release_unmaps_the_pages(tmp_path):
    checkpoint = resolve(write_gguf(tmp_path / "m", tensors={"w": np.ones(1 << 16, np.float32)})).open()
    data = checkpoint.tensors["w"].data

    def is_present():
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
            pages.seek(data[-1:].ctypes.data // mmap.PAGESIZE * 8)
            return bool(int.from_bytes(pages.read(8), "little") >> 63)

    assert data[-1] and is_present()
    checkpoint.release(data)
    assert not is_present()
