import json

import pytest
import torch
from safetensors.torch import save

from relume.formats.files import ModelFile
from relume.formats.safetensors import MAX_HEADER_BYTES, read_safetensors
from relume.formats.tensors import to_float32
from relume.types.errors import ModelError


def read(*contents):
    return read_safetensors([ModelFile("test.safetensors", content) for content in contents], {})


def by_hand(header, data=bytes(16)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_shards_read_back(dtype):
    tensors = {"a": torch.linspace(-3, 3, 15).reshape(3, 5).to(dtype), "scalar": torch.tensor(-1e4, dtype=dtype)}
    checkpoint = read(*(save({name: tensor}, {"format": "pt"}) for name, tensor in tensors.items()))
    assert list(checkpoint.tensors) == list(tensors)
    for name, tensor in checkpoint.tensors.items():
        assert to_float32(tensor.data, tensor.type).reshape(tensor.shape).tolist() == tensors[name].float().tolist()


def test_what_cannot_be_a_weight_is_listed_apart():
    others = {"mask": torch.ones(3, dtype=torch.bool), "ids": torch.arange(3), "nothing": torch.ones(0, 4)}
    checkpoint = read(save({"w": torch.ones(2), **others}))
    assert list(checkpoint.tensors) == ["w"]
    assert checkpoint.other_tensors == {"mask": "BOOL", "ids": "I64", "nothing": "F32"}


def test_a_file_cut_anywhere_says_so():
    content = save({"w": torch.ones(4)})
    for size in range(1, len(content)):
        with pytest.raises(ModelError, match="cut off"):
            read(content[:size])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<html><body>", "web page"),
        (b"GGUF" + bytes(30), "does not start as"),
        (b"\xff" * 8 + b"{}", "cut off"),
        (by_hand(b"{" + b" " * MAX_HEADER_BYTES + b"}"), "over the limit"),
        (by_hand(b'{"a":' + b"[" * 100_000), "not valid JSON"),
        (by_hand(b'{"a":' + b"9" * 100_000 + b"}"), "not valid JSON"),
        (by_hand({"w": 1}), "no valid"),
        (by_hand({"w": entry(shape=[-1, -2])}), "no valid"),
        (by_hand({"w": entry(shape=[2.0])}), "no valid"),
        (by_hand({"w": entry(shape=[1] * 999)}), "no valid"),
        (by_hand({"w": entry(data_offsets=[-8, 0])}), "no valid"),
        (by_hand({"w": entry(data_offsets=[8, 0])}), "no valid"),
        (by_hand({"w": entry(shape=[3])}), "has 8 bytes"),
        (by_hand({"w": entry(data_offsets=[16, 24])}), "cut off"),
        (by_hand({"a": entry(), "b": entry(data_offsets=[4, 12])}), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_bad_file_gets_its_own_message(content, message):
    with pytest.raises(ModelError, match=message):
        read(content)


def test_a_tensor_in_two_shards_is_refused():
    with pytest.raises(ModelError, match="also in another shard"):
        read(*[save({"w": torch.ones(1)})] * 2)
