"""Real OpenVINO exports, and how close Relume's logits are to OpenVINO's own on each.

    python benchmarks/exports.py make EXPORTS MODEL [--recipes int4 ...]   # needs optimum-intel and nncf
    python benchmarks/exports.py families EXPORTS [MODEL_TYPE ...]         # the same, of tiny random models
    python benchmarks/exports.py check EXPORTS                             # needs only Relume

MODEL is a Hugging Face folder. The exporter may be in an environment of its own: it leaves OpenVINO's logits, computed
in float32, in each export. `race.py single EXPORT --engines relume openvino` races the two on one of them.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
os.environ["CI"] = "true"  # otherwise importing OpenVINO may report its use to Intel

REFERENCE = "openvino_logits.npz"
TOKENS, TINY_TOKENS = 500, 40
MOST_DIVERGENCE = 0.02
MOST_TINY_DISTANCE = 0.03  # a misread tensor gives about 1
# As nncf.compress_weights takes them, which is what optimum-cli calls. SmolLM2's widths are no multiples of 128.
RECIPES = {
    "int4": {"mode": "int4_asym", "group_size": 64},
    "int4-sym-awq": {"mode": "int4_sym", "group_size": 64, "awq": True},
    "int8": {"mode": "int8_asym"},
    "f16": None,
    "int4-awq": {"mode": "int4_asym", "group_size": 64, "awq": True},
    "int4-sym": {"mode": "int4_sym", "group_size": 32},
    "int4-rows": {"mode": "int4_asym", "group_size": -1},
}
TINY_RECIPE = {"mode": "int4_asym", "group_size": 32, "awq": True}


def export_plainly(model: Path, export: Path, **options: bool) -> None:
    """With the weights in the model's own type."""
    from optimum.exporters.openvino import main_export

    main_export(str(model), export, task="text-generation-with-past", **options)


def compress(plain: Path, export: Path, recipe: dict | None) -> None:
    import nncf
    import openvino

    shutil.copytree(plain, export, ignore=shutil.ignore_patterns("openvino_model.*"), dirs_exist_ok=True)
    graph = openvino.Core().read_model(plain / "openvino_model.xml")
    if recipe:
        lenient = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.IGNORE)
        settings = recipe | {"mode": nncf.CompressWeightsMode(recipe["mode"]), "advanced_parameters": lenient}
        graph = nncf.compress_weights(graph, **settings)
    openvino.save_model(graph, export / "openvino_model.xml", compress_to_fp16=not recipe)


def save_reference(export: Path, tokens: list[int]) -> None:
    from tests.support.logits_of_openvino import openvino_logits

    np.savez(export / REFERENCE, tokens=tokens, logits=openvino_logits(export, tokens))


def make(folder: Path, model: Path, recipes: list[str]) -> None:
    from tokenizers import Tokenizer

    text = " ".join((ROOT / "LICENSE").read_text(encoding="utf-8").split())
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids[:TOKENS]
    plain = folder / f"{model.name}-plain"
    export_plainly(model, plain, convert_tokenizer=True)
    for recipe in recipes:
        compress(plain, export := folder / f"{model.name}-{recipe}", RECIPES[recipe])
        save_reference(export, tokens)


def families(folder: Path, model_types: list[str]) -> None:
    """Each in BF16 as the exporter leaves it, and in int4 with AWQ. Some need another version of transformers."""
    from safetensors.torch import load_file, save_file

    from relume.models.families import EXPORTED
    from tests.support.tiny_models import tiny_model

    tokens = np.random.default_rng(0).integers(5, 380, TINY_TOKENS).tolist()
    for model_type in model_types or EXPORTED:
        plain, compressed = (folder / f"tiny-{model_type}-{kind}" for kind in ("bf16", "int4-awq"))
        # The exporter leaves out Gemma 2's cap on attention's scores, which Relume keeps.
        changes = {"attn_logit_softcapping": None} if model_type == "gemma2" else {}
        if model_type.startswith("gemma4"):  # alone, its decoder is traced only with a window of the example's length
            changes = {"sliding_window": 16}
        with tempfile.TemporaryDirectory() as scratch:
            source = tiny_model(model_type, dtype="bfloat16", **changes).save(Path(scratch))
            tensors = load_file(source / "model.safetensors")
            halved = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}
            save_file(halved, source / "model.safetensors", {"format": "pt"})
            try:
                export_plainly(source, plain, convert_tokenizer=False)
            except (ValueError, KeyError) as error:
                print(f"{model_type} is not exported: {error}")
                continue
            for file in source.glob("tokenizer*"):
                shutil.copy(file, plain)
        compress(plain, compressed, TINY_RECIPE)
        for export in (plain, compressed):
            save_reference(export, tokens)


def check(folder: Path) -> None:
    """A tiny model runs on PyTorch, whose activations are not rounded, so that any difference is the reader's."""
    from accuracy import divergence

    from tests.support.logits import distance, relume_logits

    passed = []
    for file in sorted(folder.glob(f"*/{REFERENCE}")):
        export, (tokens, truth) = file.parent, np.load(file).values()
        tiny = len(tokens) == TINY_TOKENS
        logits = relume_logits(export, tokens.tolist(), device="TORCH:CPU" if tiny else "CPU", cache_dir=None)
        if tiny:
            figures = {"distance": distance(logits, truth)}
        else:
            figures = {"KL": divergence(truth, logits), "top equal": (logits.argmax(1) == truth.argmax(1)).mean()}
        passed.append(figures["distance"] < MOST_TINY_DISTANCE if tiny else figures["KL"] < MOST_DIVERGENCE)
        print(export.name, json.dumps({name: float(f"{value:.3g}") for name, value in figures.items()}), flush=True)
    sys.exit(0 if passed and all(passed) else "Some exports differ too much, or there are none.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(required=True)
    parsers = {step: steps.add_parser(step.__name__) for step in (make, families, check)}
    for step, own in parsers.items():
        own.add_argument("folder", type=Path)
        own.set_defaults(step=step)
    parsers[make].add_argument("model", type=Path)
    parsers[make].add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parsers[families].add_argument("model_types", nargs="*")
    arguments = vars(parser.parse_args())
    arguments.pop("step")(**arguments)
