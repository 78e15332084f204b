"""Tiny random LoRA adapters."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

PREFIX = "base_model.model."


def random_modules(model, seed=0, rank=4, ending="_proj.weight"):
    """For each of a `TinyModel`'s projections, by the module's name: lora_A and lora_B."""
    rng, modules = np.random.default_rng(seed), {}
    for name, weights in model.tensors.items():
        if name.endswith(ending):
            down = rng.standard_normal((rank, weights.shape[1]), np.float32) / weights.shape[1] ** 0.5
            modules[name.removesuffix(".weight")] = down, rng.standard_normal((len(weights), rank), np.float32) / 8
    return modules


def save_peft(folder, modules, more_tensors=(), **settings):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"{PREFIX}{name}.lora_{half}.weight": values
        for name, pair in modules.items()
        for half, values in zip("AB", pair, strict=True)
    }
    save_file(tensors | dict(more_tensors), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 8, **settings}))
    return folder


def save_gguf_adapter(path, architecture, modules, alpha, stored_as="F32"):
    """`modules` have GGUF's names."""
    writer, kind = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[stored_as]
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for name, pair in modules.items():
        for half, values in zip("ab", pair, strict=True):
            data = gguf.quantize(np.ascontiguousarray(values, np.float32), kind)
            writer.add_tensor(f"{name}.weight.lora_{half}", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
