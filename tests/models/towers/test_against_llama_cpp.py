"""So that the tests' mmproj writer and Relume's reader cannot share a mistake."""

import ctypes

import numpy as np
import pytest

import relume
from tests.support.logits import distance
from tests.support.tiny_vlms import FAMILIES, GEMMA4S, TILE, picture, tiny_vlm
from tests.support.vlm_reference import ask, embeddings, load_core, question


def llama_cpp_embeddings(model, mmproj, pixels, width):
    from llama_cpp import Llama
    from llama_cpp import mtmd_cpp as mtmd

    llama, options = Llama(str(model), n_ctx=64, verbose=False), mtmd.mtmd_context_params_default()
    options.n_threads, options.warmup, options.use_gpu = 1, False, False
    options.image_min_tokens, options.image_max_tokens = 4, 70
    context = mtmd.mtmd_init_from_file(bytes(mmproj), llama.model, options)
    assert context
    data = (ctypes.c_uint8 * pixels.size).from_buffer_copy(pixels.tobytes())
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data))
    marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
    text = mtmd.mtmd_input_text(marker, len(marker), False, True)
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1) == 0
    rows = []
    for index in range(mtmd.mtmd_input_chunks_size(chunks)):
        chunk = mtmd.mtmd_input_chunks_get(chunks, index)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
            assert mtmd.mtmd_encode_chunk(context, chunk) == 0
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
            rows.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy())
    mtmd.mtmd_free(context)
    return np.concatenate(rows)


# Not LLaVA: llama.cpp leaves out the file's last layer and puts the class token last, unlike transformers.
@pytest.mark.peer
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llava"])
def test_llama_cpp_reads_the_same_tower(family, tmp_path, tiny_llama_gguf):
    """The picture has the size that the tower takes, since the two engines scale differently."""
    vlm = tiny_vlm(family)
    vlm.images["size"] = {"longest_edge": TILE} if family == "idefics3" else vlm.images.get("size")
    vlm.config["vision_config"] = {**vlm.config["vision_config"], "window_size": 112}  # fixed in llama.cpp
    pixels = picture(160, 24) if family.startswith("qwen") else picture(TILE, TILE)
    pixels = picture(120, 84) if family in GEMMA4S else pixels
    model, mmproj = vlm.save_gguf(tmp_path)
    core = load_core(model, relume.Tokenizer(vlm.save(tmp_path / "folder")), mmproj=mmproj, max_image_tokens=70)
    ours = embeddings(ask(core, [question("Hm?", pixels)])[0])
    decoder = model if family.startswith("qwen3_vl") else tiny_llama_gguf  # it must take embeddings of their width
    assert distance(ours, llama_cpp_embeddings(decoder, mmproj, pixels, ours.shape[1])[-len(ours) :]) < 0.02
