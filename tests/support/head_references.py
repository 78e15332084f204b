"""What transformers and llama.cpp make of a draft. Each reference gives the logits for a `Guess`."""

import ctypes
from copy import deepcopy
from functools import cache

import numpy as np

from tests.support.logits import load_transformers


def _mtp_layer(decoder, tensors):
    """transformers drops the head, so its layer is loaded into a model of one layer."""
    import torch

    config = deepcopy(decoder.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    head = type(decoder)(config).eval().requires_grad_(False)
    weights = {name[4:]: torch.tensor(values) for name, values in tensors.items() if name.startswith("mtp.")}
    if experts := range(getattr(config, "num_experts", 0)):
        gate, up, down = (
            torch.stack([weights.pop(f"layers.0.mlp.experts.{each}.{role}_proj.weight") for each in experts])
            for role in ("gate", "up", "down")
        )
        weights["layers.0.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights["layers.0.mlp.experts.down_proj"] = down
    norms, fc = [deepcopy(head.norm) for _ in range(2)], weights.pop("fc.weight")
    for norm, name in zip(norms, ("embedding", "hidden"), strict=True):
        norm.weight.copy_(weights.pop(f"pre_fc_norm_{name}.weight"))
    head.load_state_dict(weights | {"embed_tokens.weight": decoder.embed_tokens.weight})

    def run(embedded, hidden, positions=None):
        """Returns the last row."""
        joined = torch.cat([norms[0](embedded), norms[1](hidden)], 2)
        return head(inputs_embeds=joined @ fc.T, position_ids=positions, use_cache=False).last_hidden_state[:, -1:]

    return run


def mtp_in_transformers(folder, tensors):
    import torch

    model = load_transformers(folder)
    head = _mtp_layer(model.model, tensors)

    @cache
    def hidden_rows(*tokens):
        return model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state

    def logits(guess):
        tokens, hidden = torch.tensor([guess.tokens + guess.drafts]), hidden_rows(*guess.tokens[:-1])
        hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        while hidden.shape[1] <= tokens.shape[1]:
            hidden = torch.cat([hidden, head(model.model.embed_tokens(tokens[:, : hidden.shape[1]]), hidden)], 1)
        return model.lm_head(hidden[0, -1]).numpy()

    return logits


def mtp_after_pictures(reference, messages, tensors):
    """The head is given the embeddings and the three positions that the decoder of a `Reference` is given."""
    import torch

    inputs, decoder, given = reference.inputs(messages), reference.model.model.language_model, {}
    head = _mtp_layer(decoder, tensors)

    def note(module, arguments, keywords, output):
        given.update(keywords, hidden=output.last_hidden_state)

    decoder.register_forward_hook(note, with_kwargs=True)

    def logits(guess):
        reference.log_probs(inputs, [*guess.tokens[inputs["input_ids"].shape[1] :], *guess.drafts, 0])
        embedded, positions = given["inputs_embeds"], given["position_ids"]
        hidden = torch.cat([torch.zeros_like(embedded[:, :1]), given["hidden"][:, : len(guess.tokens) - 1]], 1)
        while (rows := hidden.shape[1]) <= embedded.shape[1]:
            hidden = torch.cat([hidden, head(embedded[:, :rows], hidden, positions[..., :rows])], 1)
        return reference.model.lm_head(hidden[0, -1]).numpy()

    return logits


def assistant_in_transformers(folder, assistant_folder):
    """As its candidate generator calls it, with the keys that the model's cache holds between steps."""
    import torch

    model, assistant = load_transformers(folder), load_transformers(assistant_folder)

    def logits(guess):
        done = model.model(torch.tensor([guess.tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        hidden, shared = done.last_hidden_state[:, -1:], dict(done.shared_kv_states)
        kept = model.config.sliding_window - 1
        shared["sliding_attention"] = tuple(each[:, :, -kept:] for each in shared["sliding_attention"])
        for token in guess.tokens[-1:] + guess.drafts:
            joined = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], 2)
            position = torch.tensor([[len(guess.tokens) - 1]])
            result = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared, use_cache=False)
            hidden = result.last_hidden_state
        return result.logits[0, 0].numpy()

    return logits


def head_in_llama_cpp(path, head_path, shares_cache=False):
    """In the order of calls of its common/speculative.cpp."""
    import llama_cpp as api

    def load(file):
        parameters = api.llama_model_default_params()
        parameters.load_mtp = True
        model = api.llama_model_load_from_file(str(file).encode(), parameters)
        assert model
        return model

    def open_context(model, other=None):
        parameters = api.llama_context_default_params()
        parameters.n_ctx, parameters.n_threads, parameters.n_threads_batch = 256, 1, 1
        if other:
            parameters.ctx_type, parameters.ctx_other = api.LLAMA_CONTEXT_TYPE_MTP, other
        context = api.llama_init_from_model(model, parameters)
        assert context
        api.llama_set_embeddings_nextn(context, True, bool(other))
        return context

    def process(context, tokens, start, hidden=None):
        """Returns the rows' hidden states."""
        batch = api.llama_batch_ext_init(context)
        for row, token in enumerate(tokens):
            index = api.llama_batch_ext_add_token(batch, 0, token)
            api.llama_batch_ext_set_pos(batch, index, (api.llama_pos * 4)(*[start + row] * 4))
            api.llama_batch_ext_set_output_logits(batch, index, True)
            if hidden is not None:
                state = api.llama_embd(hidden[row].ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, width)
                assert api.llama_batch_ext_set_embd_state(batch, index, state)
        assert api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        api.llama_batch_ext_free(batch)
        return np.array([api.llama_get_embeddings_nextn_ith(context, row)[:width] for row in range(len(tokens))], "f")

    api.llama_backend_init()
    model = load(path)
    width, vocab_size = api.llama_model_n_embd(model), api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    target = open_context(model)
    head = open_context(load(head_path), target)

    def logits(guess):
        for context in (target, head):
            api.llama_memory_clear(api.llama_get_memory(context), True)
        known = guess.tokens[:-1]
        hidden = process(target, known, 0)
        if not shares_cache:
            process(head, known, 0, np.concatenate([np.zeros_like(hidden[:1]), hidden]))
        for depth, token in enumerate(guess.tokens[-1:] + guess.drafts):
            hidden = process(head, [token], len(known) + (0 if shares_cache else depth), hidden[-1:])
        return np.array(api.llama_get_logits_ith(head, 0)[:vocab_size], "f")

    return logits
