"""What OpenVINO itself makes of an exported model. This imports nothing of Relume's, for the exporter's environment."""

import os

import numpy as np

IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def openvino_logits(folder, tokens, types=0):
    os.environ["CI"] = "true"  # otherwise importing OpenVINO may report its use to Intel
    import openvino

    model = openvino.Core().compile_model(folder / "openvino_model.xml", "CPU", IN_FLOAT32)
    ids = np.array([tokens])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(tokens))[None]}
    inputs |= {"beam_idx": np.zeros(1, np.int32), "token_type_ids": np.zeros_like(ids) + types}
    wanted = {name for each in model.inputs for name in each.names}
    return model.create_infer_request().infer({name: inputs[name] for name in wanted & inputs.keys()})[0][0]
