"""A server on the Triton back end, with a stand-in that notes what Triton would compile and runs no kernel."""

from inspect import signature

import pytest
import torch

import relume
from relume.backends.torch.backend import TorchBackend
from relume.engine.runner import Runner
from relume.runtime.core import Core
from relume.runtime.properties import read_properties
from relume.runtime.retriever import Retriever
from relume.server.cards import ModelCard
from relume.server.catalog import Listed
from tests.support.accelerators import ON_CUDA
from tests.support.fake_engine import add, finish, generate
from tests.support.server import hosting
from tests.support.tiny_encoders import save_folder, tiny_encoder
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import ask, question

pytestmark = pytest.mark.skipif(ON_CUDA, reason="the stand-in replaces Triton's interpreter")


def specialisation(parameter, value, unspecialised):
    """What of an argument is part of a compiled kernel's key."""
    if "constexpr" in str(parameter.annotation) or value is None:
        return value
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    return (value == 1, value % 16 == 0) if isinstance(value, int) and parameter.name not in unspecialised else None


@pytest.fixture
def compiled(monkeypatch):
    interpreter, keys = pytest.importorskip("triton.runtime.interpreter"), set()

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            pairs = zip(signature(kernel.fn).parameters.values(), arguments, strict=True)
            unspecialised = kernel.kwargs["do_not_specialize"] or ()
            keys.add((kernel.fn.__name__, *(specialisation(*pair, unspecialised) for pair in pairs), *options.items()))
            if kernel.fn.__name__ != "store":
                arguments[0].zero_()

        return launch

    monkeypatch.setattr(interpreter.InterpretedFunction, "__getitem__", launcher)
    monkeypatch.setattr("relume.loading.options.open_backend", lambda *_: TorchBackend(torch.device("cpu"), 1, True))
    return keys


def properties(**more):
    blocks = {"num_kv_blocks": 100, "num_linear_attention_blocks": 100, "enable_prefix_caching": True}
    scheduler = relume.SchedulerConfig(**blocks, max_num_batched_tokens=more.pop("tokens", 64))
    return read_properties((), (), {"device": "TORCH:CPU", "scheduler_config": scheduler, **more})


@pytest.mark.parametrize(
    ("family", "more"),
    [("qwen3_moe", {"tokens": 512}), ("qwen3_5_text", {"mtp": True}), ("glm4_moe_lite", {}), ("qwen4_moe_text", {})],
    ids=["experts", "recurrent, with a head", "latent", "sparse"],
)
def test_no_request_waits_for_a_kernel(compiled, family, more, tmp_path):
    core = Core.load(tiny_model(family).save(tmp_path), properties(quantize="q8_0", **more))
    with hosting(core) as server:
        ready = set(compiled)
        server.service.catalog.loaded[core.name].engine_loop.close()  # this thread steps, so batches are as written
        for lengths in ([1], [3], [20, 7, 5], [min(150, core.context_length - 4)] * 3, [2] * 20):
            for at, length in enumerate(lengths):
                add(core.engine, [3 + at] * length, max_new_tokens=3, ignore_eos=True)
            finish(core.engine)
        assert {"gemm", "gemv"} <= {key[0] for key in ready} and compiled == ready


def test_a_tower_is_loaded_and_compiled_before_the_first_picture(compiled, tmp_path):
    core = Core.load(tiny_vlm("qwen2_vl").save(tmp_path), properties(quantize="q8_0"))
    with hosting(core):
        ready = set(compiled)
        ask(core, [question("What?", picture(90, 70))], max_new_tokens=2)
        assert compiled == ready


def test_no_text_waits_for_an_embedders_kernels(compiled, tmp_path):
    retriever = Retriever.load(save_folder(tiny_encoder("bert"), tmp_path), properties(quantize="q8_0"))
    served = Listed(ModelCard("later", 64, None), lambda: retriever).serve(None)  # as the catalog loads any model
    ready = set(compiled)
    for count, pooling in [(1, "cls"), (3, "mean"), (40, "cls")]:
        retriever.run([retriever.embedding("a b c", pooling=pooling)] * count)
    served.close()
    assert ready and compiled == ready


def test_warming_up_leaves_no_trace_but_its_graphs(tmp_path, monkeypatch):
    def load():
        return Core.load(path, properties(tokens=16)).engine

    def answer(engine):
        request = generate(engine, [0] * 40, max_new_tokens=5, ignore_eos=True)
        return request.results()[0].generated_ids, request.stats.cached_tokens

    path = tiny_model("lfm2").save(tmp_path)
    expected, engine = answer(load()), load()
    monkeypatch.setattr("relume.engine.runner.needs_warm_up", lambda backend: True)
    before, storages = engine.metrics(), engine.require_open().storages
    for storage in storages:
        storage.cache.slots.fill_(7)
    engine.warm_up()
    assert engine.metrics() == before and not engine.totals.steps
    for storage in storages:
        cache = storage.cache
        owned = cache.slots[:, :, : -cache.block_size] if hasattr(cache, "block_size") else cache.slots[:-1]
        assert (owned == 7).all() and not (cache.slots == 7).all()
    assert answer(engine) == expected
    assert engine.metrics().graph_hits == 4 and not engine.metrics().graph_captures


@pytest.mark.parametrize("device", ["CPU", "TORCH:CPU"])
def test_a_cpu_starts_with_no_pass_and_no_tower(device, tmp_path, monkeypatch):
    core = Core.load(tiny_vlm().save(tmp_path), properties(device=device))
    monkeypatch.setattr(Runner, "run", None)
    with hosting(core):
        assert core.engine.tile_encoder is None
