"""So that the tests' mmproj writer and Relume's reader cannot share a mistake."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest

import relume
from tests.support.logits import distance
from tests.support.tiny_qwen3_vl import save_with_whole_rope
from tests.support.tiny_vlms import FAMILIES, GEMMA4S, TILE, picture, tiny_vlm
from tests.support.vlm_reference import ask, embeddings, load_core, question


@contextmanager
def llama_cpp_prompt(model, mmproj, pixels, text):
    """The decoder, the tower, and the chunks of a text in which {} stands for the picture."""
    from llama_cpp import Llama
    from llama_cpp import mtmd_cpp as mtmd

    llama = Llama(str(model), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    options = mtmd.mtmd_context_params_default()
    options.n_threads, options.warmup, options.use_gpu = 1, False, False
    options.image_min_tokens, options.image_max_tokens = 4, 70
    context = mtmd.mtmd_init_from_file(bytes(mmproj), llama.model, options)
    assert context
    data = (ctypes.c_uint8 * pixels.size).from_buffer_copy(pixels.tobytes())
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data))
    marked, chunks = text.format(mtmd.mtmd_default_marker().decode()).encode(), mtmd.mtmd_input_chunks_init()
    given = mtmd.mtmd_input_text(marked, len(marked), False, True)
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(given), bitmaps, 1) == 0
    yield llama, context, chunks
    mtmd.mtmd_free(context)


def llama_cpp_embeddings(context, chunks, width):
    from llama_cpp import mtmd_cpp as mtmd

    rows = []
    for index in range(mtmd.mtmd_input_chunks_size(chunks)):
        chunk = mtmd.mtmd_input_chunks_get(chunks, index)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
            assert mtmd.mtmd_encode_chunk(context, chunk) == 0
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
            rows.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy())
    return np.concatenate(rows)


def llama_cpp_log_probs(llama, context, chunks, batch):
    """Of the token that follows the chunks."""
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    end = llama_cpp.llama_pos()
    assert mtmd.mtmd_helper_eval_chunks(context, llama.ctx, chunks, 0, 0, batch, True, ctypes.byref(end)) == 0
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
    return logits - np.logaddexp.reduce(logits)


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
    with llama_cpp_prompt(decoder, mmproj, pixels, "{}") as (_, context, chunks):
        assert distance(ours, llama_cpp_embeddings(context, chunks, ours.shape[1])[-len(ours) :]) < 0.02


@pytest.mark.peer
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", *GEMMA4S])
def test_llama_cpp_answers_alike_where_a_picture_changes_the_decoder(family, tmp_path):
    """By DeepStack, by per-layer embeddings, or by tokens that see ahead."""
    vlm, pixels = tiny_vlm(family), picture(120, 84) if family in GEMMA4S else picture(64, 40)
    if family == "qwen3_vl_moe":  # some experts all but tie here, and how llama.cpp is built would decide between them
        vlm.text.config["num_experts_per_tok"] = vlm.text.config["num_experts"]
    model, mmproj = vlm.save_gguf(tmp_path)
    if family not in GEMMA4S:
        save_with_whole_rope(vlm, model)
    core = load_core(model, mmproj=mmproj, max_image_tokens=70)
    ours = ask(core, [question("Hm?", pixels)], max_new_tokens=1, logprobs=20)[1].results()[0].top_log_probs[0]
    # llama.cpp knows E2B by its width, which the tiny one has not got. Alone in its batch, no token can see ahead.
    batch = 1 if family == "gemma4" else 256
    text = "<|im_start|>user\n{}Hm?<|im_end|>\n<|im_start|>assistant\n"
    with llama_cpp_prompt(model, mmproj, pixels, text) as prompt:
        theirs = llama_cpp_log_probs(*prompt, batch)
    assert distance(np.array(list(ours.values())), theirs[list(ours)]) < 0.02
