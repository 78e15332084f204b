import threading

import gguf
import numpy as np
import pytest

from relume.formats.tensors import TensorType
from relume.loading import convert, pieces
from relume.loading.loader import Loader
from relume.loading.options import LoadOptions
from relume.loading.recipe import Recipe
from relume.loading.stages import Stages
from relume.loading.store import writer
from relume.models.families import plan_model
from relume.sources.resolve import resolve
from relume.types.errors import ConfigError
from tests.support.loading import PlainBackend, load, logit_bits, plain_weights, read_recipe, warnings_in
from tests.support.tiny_models import tiny_model


@pytest.mark.parametrize("cached", [False, True])
def test_weights_arrive_whole_aligned_and_end_to_end(tmp_path, monkeypatch, cached):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    monkeypatch.setattr(writer, "HUGE_PAGE", 1000)
    model = tiny_model("llama").save_gguf(tmp_path / "m.gguf", lambda name: "Q8_0" if "attn_v" in name else "Q4_0")
    plan = plan_model(resolve(model).open())
    weights = plain_weights(model, cache_dir=tmp_path if cached else None, threads=3)
    assert weights.keys() == plan.matrices.keys() | plan.vectors.keys()
    for name, parts in plan.matrices.items():
        runs = weights[name]
        assert b"".join(run.data.tobytes() for run in runs) == b"".join(part.read().tobytes() for part in parts)
        assert runs[0].data.ctypes.data % 64 == 0
    for name, values in plan.vectors.items():
        np.testing.assert_array_equal(weights[name], values, strict=True)
    qk, v = weights["layers.0.qkv"]
    assert [(run.type, run.rows) for run in (qk, v)] == [(TensorType.Q4_0, 96), (TensorType.Q8_0, 32)]
    assert v.data.ctypes.data == qk.data.ctypes.data + len(qk.data)


def test_logits_do_not_depend_on_pieces_or_threads(tmp_path, monkeypatch):
    model = tiny_model("llama", head_dim=20, vocab_size=1001).save(tmp_path, np.float16)
    expected = logit_bits(load(model, quantize="q8_0"))
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    assert logit_bits(load(model, quantize="q8_0", threads=2)) == expected


def test_every_byte_of_a_matrix_is_released_and_a_large_one_in_pieces(tiny_llama, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    released, plans = [], []

    def recording_recipe(checkpoint):
        checkpoint.release = lambda data: released.append((data.ctypes.data, len(data)))
        plans.append(plan_model(checkpoint))
        return Recipe(plans[0], {})

    Loader(LoadOptions()).load(resolve(tiny_llama), "decoder", recording_recipe, PlainBackend())
    origins = [part.origin for parts in plans[0].matrices.values() for part in parts]
    assert {(origin.ctypes.data, len(origin)) for origin in origins} <= set(released)
    assert released[0] == (origins[0].ctypes.data, 16 * 64 * 4)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "safetensors"), ("llama", "gguf")])
def test_transposed_and_reordered_rows_are_read_a_piece_at_a_time(tmp_path, monkeypatch, family, kind):
    model = tiny_model(family, **({"head_dim": 20} if kind == "gguf" else {}))  # heads that straddle pieces
    path = model.save_gguf(tmp_path / "model.gguf") if kind == "gguf" else model.save(tmp_path)
    whole = plain_weights(path)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    heights, pack = set(), PlainBackend.pack
    monkeypatch.setattr(PlainBackend, "pack", lambda *arguments: heights.add(len(arguments[2])) or pack(*arguments))
    in_pieces = plain_weights(path)
    assert max(heights) == 16
    for name in plan_model(resolve(path).open()).matrices:
        assert [run.data.tobytes() for run in in_pieces[name]] == [run.data.tobytes() for run in whole[name]]


def test_conversion_reads_only_a_few_pieces_ahead_and_its_threads_end_with_it(tiny_llama, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    monkeypatch.setattr(convert, "default_threads", lambda: 3)
    packed, pack = [], pieces.Piece.pack
    monkeypatch.setattr(pieces.Piece, "pack", lambda piece, backend: packed.append(piece) or pack(piece, backend))
    before = set(threading.enumerate())
    stream = convert.Conversion(resolve(tiny_llama), read_recipe, PlainBackend(), LoadOptions(), Stages()).converted()
    next(stream)
    stream.close()
    assert len(packed) == 3 + 1
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
@pytest.mark.parametrize("stored_as", ["F32", "F16", "BF16"])
def test_quantising_gives_the_gguf_packages_blocks(tmp_path, stored_as, quantize):
    model = tiny_model("qwen3_moe").save_gguf(tmp_path / "model.gguf", stored_as)
    floats = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(model).tensors
    }
    weights = plain_weights(model, quantize=quantize)
    for name, source, target in [
        ("embedding", "token_embd", "Q8_0"),
        ("output", "output", "Q8_0"),
        ("layers.1.attention_output", "blk.1.attn_output", quantize.upper()),
        ("layers.1.experts.down", "blk.1.ffn_down_exps", quantize.upper()),
        ("layers.1.router", "blk.1.ffn_gate_inp", "F32"),
    ]:
        [run] = weights[name]
        assert run.type.name == target
        assert (
            run.data.tobytes() == gguf.quantize(floats[source + ".weight"], gguf.GGMLQuantizationType[target]).tobytes()
        )


def test_rows_that_blocks_do_not_fit_stay_float_and_are_named(tmp_path, caplog):
    weights = plain_weights(tiny_model("llama", intermediate_size=80).save(tmp_path), quantize="q4_0")
    assert weights["layers.0.down"][0].type is TensorType.F32
    assert weights["layers.0.gate_up"][0].type is TensorType.Q4_0
    [warning] = warnings_in(caplog)
    assert warning.endswith(": layers.0.down, layers.1.down.")


def test_a_quantised_model_is_not_quantised_again(tmp_path):
    with pytest.raises(ConfigError, match=r"already quantised \(Q8_0\)"):
        plain_weights(tiny_model("llama").save_gguf(tmp_path / "model.gguf", "Q8_0"), quantize="q4_0")


def test_the_parts_of_a_model_have_their_own_entries_and_one_report(tmp_path, tiny_llama):
    def load_parts(*parts):
        loader = Loader(LoadOptions(cache_dir=tmp_path))
        for part in parts:

            def recipe(checkpoint, part=part):
                return Recipe(plan_model(checkpoint), {"part": (part,)})

            assert loader.load(resolve(tiny_llama), part, recipe, PlainBackend()).details == {"part": [part]}
        return loader.report("model").cache

    assert [load_parts("decoder"), load_parts("tower", "decoder"), load_parts("tower", "decoder")] == [
        "miss",
        "miss",
        "hit",
    ]
