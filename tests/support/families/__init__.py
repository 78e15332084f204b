"""Tiny models of the families that are not plainly like Llama, one file each. A file has:

    CONFIGS                  by model_type, the keys of a config.json
    tensors(config, random)  the weights by their published names; `random(name, *shape)` draws one that suits its name
    to_gguf(model)           a `TinyGGUF`, as llama.cpp's converter writes it

and may have:

    HF_CONFIGS               as CONFIGS, for model_types that only cases in HF_ONLY use
    VARIANTS, HF_ONLY        more cases, by name: a model_type and changes to its config
    NO_PEER                  the cases that llama.cpp cannot run, or runs otherwise than transformers
    MISTAKES                 a case, and a change to its config that must show in the logits
    EXACT                    the cases to try under every schedule
    OPTIONAL                 a pattern for tensors that are unused, or that a file may lack
"""

import pkgutil
from importlib import import_module

MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
BY_MODEL_TYPE = {
    model_type: module for module in MODULES for model_type in module.CONFIGS | getattr(module, "HF_CONFIGS", {})
}


def merged(table):
    return {key: value for module in MODULES for key, value in getattr(module, table, {}).items()}


def joined(entries):
    return [entry for module in MODULES for entry in getattr(module, entries, ())]
