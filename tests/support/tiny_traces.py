"""Tiny exports that have every step as optimum-intel and openvino-tokenizers write it, for loading from memory."""

import json
from xml.etree import ElementTree

import numpy as np

from relume.text.spelling import spelt_bytes
from tests.support.tiny_exports import Export, Graph
from tests.support.tiny_models import TinyModel, head_size

NO_END = 2**63 - 1


def in_memory(graph):
    return graph.xml().decode(), np.frombuffer(graph.constants, np.uint8)


class Trace(Export):
    """Llama, Mistral, Qwen2, Qwen3 or Phi-3. Tests override a step to make another family."""

    def __init__(self, model):
        super().__init__(TinyModel(model.config, dict(model.tensors)), "f32")
        self.config, self.size = model.config, head_size(model.config)
        self.ids, self.positions, self.past = (
            self.graph.node("Parameter", name, shape=(1, -1), element_type="i64") for name in ("ids", "places", "past")
        )
        table = self.matrix("model.embed_tokens")
        x = self.embed("model.embed_tokens", table, self.ids)
        self.tables, self.seen = self.rope_tables(), self.mask()
        for at in (f"model.layers.{layer}" for layer in range(self.config["num_hidden_layers"])):
            x = self.add(x, self.attention(at + ".self_attn", self.rms_norm(at + ".input_layernorm", x)))
            x = self.add(x, self.feed_forward(at + ".mlp", self.rms_norm(at + ".post_attention_layernorm", x)))
        tied = table if self.config["tie_word_embeddings"] else None
        self.step("Result", self.linear("lm_head", self.rms_norm("model.norm", x), tied))

    def step(self, kind, *inputs, **settings):
        """A number among the inputs becomes a constant."""
        types = {int: "i64", float: "f32"}
        nodes = [each if isinstance(each, str) else self.graph.constant(each, types[type(each)]) for each in inputs]
        return self.graph.node(kind, None, *nodes, **settings)

    def add(self, x, change):
        return self.step("Add", x, change)

    def slice(self, x, start, stop):
        return self.step("Slice", x, start, stop, 1, -1)

    def rms_norm(self, module, x):
        mean = self.step("Add", self.step("ReduceMean", self.step("Power", x, 2.0), -1), self.config["rms_norm_eps"])
        x = self.step("Multiply", x, self.step("Divide", 1.0, self.step("Sqrt", mean)))
        return self.op(module, "mul", "Multiply", self.vector(module + ".weight"), x)

    def rope_tables(self):
        scaling, at = self.config.get("rope_scaling"), "model.rotary_emb"
        self.pairs = int(self.size * self.config.get("partial_rotary_factor", 1)) // 2
        periods = self.config["rope_theta"] ** np.linspace(0, 1, self.pairs, endpoint=False)
        frequencies = self.graph.constant(1 / periods) if not scaling else None
        if scaling:  # LongRoPE
            length = self.step("Add", self.step("ReduceMax", self.positions), 1)
            is_long = self.step("Greater", length, self.config["original_max_position_embeddings"])
            factors = (self.graph.constant(scaling[key]) for key in ("long_factor", "short_factor"))
            chosen = self.op(at, "where", "Select", is_long, *factors)
            frequencies = self.step("Power", self.op(at, "mul", "Multiply", chosen, self.graph.constant(periods)), -1.0)
        half = self.step("Transpose", self.op(at, "matmul", "MatMul", frequencies, self.graph.convert(self.positions)))
        angles = self.step("Concat", half, half)
        tables = [self.step(kind, angles) for kind in ("Cos", "Sin")]
        return [self.step("Multiply", each, scaling["attention_factor"]) for each in tables] if scaling else tables

    def mask(self):
        places = self.step("Range", 0, self.step("ShapeOf", self.ids), 1)
        keys, queries = self.step("Unsqueeze", places, 0), self.step("Unsqueeze", places, 1)
        seen = self.step("LessEqual", keys, queries)
        if self.config["model_type"] in ("mistral", "phi3"):
            seen = self.step("BitwiseAnd", seen, self.within_window(keys, queries))
        return self.step("Select", seen, 0.0, -65504.0)

    def within_window(self, keys, queries):
        return self.step("Greater", keys, self.step("Add", queries, -self.config["sliding_window"]))

    def turn(self, whole):
        width = 2 * self.pairs
        x = self.slice(whole, 0, width) if width < self.size else whole
        swapped = self.step("Multiply", self.slice(x, self.pairs, NO_END), -1.0), self.slice(x, 0, self.pairs)
        products = zip((x, self.step("Concat", *swapped)), self.tables, strict=True)
        x = self.step("Add", *(self.step("Multiply", *pair) for pair in products))
        return self.step("Concat", x, self.slice(whole, width, NO_END)) if width < self.size else x

    def scale(self):
        return self.size**-0.5

    def attention(self, at, x):
        counts = [self.config["num_attention_heads"], *[self.config["num_key_value_heads"]] * 2]
        if f"{at}.qkv_proj.weight" in self.original.tensors:
            fused, ends = self.linear(at + ".qkv_proj", x), (np.cumsum([0, *counts]) * self.size).tolist()
            parts = [self.slice(fused, *ends[index : index + 2]) for index in range(3)]
        else:
            parts = [self.linear(f"{at}.{name}_proj", x) for name in "qkv"]
        inputs = []
        for name, part, count in zip("qkv", parts, counts, strict=True):
            heads = self.step("Reshape", part, shape=(-1, -1, count, self.size))
            if f"{at}.{name}_norm.weight" in self.original.tensors:
                heads = self.rms_norm(f"{at}.{name}_norm", heads)
            heads = self.step("Transpose", heads)
            heads = heads if name == "v" else self.turn(heads)
            inputs.append(heads if name == "q" else self.step("Broadcast", self.step("Concat", self.past, heads)))
        mixed = self.step("ScaledDotProductAttention", *inputs, self.seen, self.scale(), causal=False)
        return self.linear(at + ".o_proj", self.step("Transpose", mixed))

    def activate(self, x):
        return self.step("Swish", x)

    def feed_forward(self, at, x):
        if f"{at}.gate_up_proj.weight" in self.original.tensors:
            gate = up = self.step("VariadicSplit", self.linear(at + ".gate_up_proj", x), -1, -1)
        else:
            gate, up = (self.linear(f"{at}.{name}_proj", x) for name in ("gate", "up"))
        return self.linear(at + ".down_proj", self.step("Multiply", self.activate(gate), up))


class TokenizerTrace:
    """Of a tokenizer.json. Each step is a node's type, its settings, and the texts that are its last inputs."""

    def __init__(self, definition, steps, decoding_steps=(), prefix=(), **notes):
        definition = json.loads(definition)
        model, added = definition["model"], {token["id"]: token for token in definition["added_tokens"]}
        spell = str.encode if model["byte_fallback"] else lambda text: spelt_bytes(text, byte_level=True)
        tokens = {at: spell(text) for text, at in model["vocab"].items()}
        tokens |= {at: token["content"].encode() for at, token in added.items()}
        self.encoder, self.decoder = encoder, decoder = Graph(), Graph()

        x = self._chain(encoder, encoder.node("Parameter", "texts", element_type="string"), steps)
        lists = [[tokens[at] for at in range(len(tokens))]]
        lists += [list(map(spell, halves)) for halves in zip(*model["merges"], strict=True)]
        tables = [node for each in (*lists, [tokens[at] for at in added]) for node in self._texts(encoder, each)]
        tables.append(encoder.constant(list(added), "i64"))
        x = encoder.node("BPETokenizer", None, *[x] * 5, *tables, byte_fallback=model["byte_fallback"])
        fixed = [encoder.constant(each, "i64") for each in (0, len(prefix), prefix)] if prefix else []
        encoder.node("Result", None, encoder.node("CombineSegments", None, *fixed, x, x, x, encoder.constant(0, "i64")))
        info = ElementTree.SubElement(encoder.root, "rt_info")
        for name, value in notes.items():
            ElementTree.SubElement(info, name, value=str(value))

        ids = decoder.node("Parameter", "ids", element_type="i64")
        skipped = decoder.constant([at for at, token in added.items() if token["special"]], "i64")
        x = decoder.node("VocabDecoder", None, ids, *self._texts(decoder, lists[0]), skipped)
        decoder.node("Result", None, self._chain(decoder, x, decoding_steps))

    def arguments(self):
        return *in_memory(self.encoder), *in_memory(self.decoder)

    @staticmethod
    def _chain(graph, x, steps):
        for kind, settings, *texts in steps:
            x = graph.node(kind, None, x, *(graph.constant(list(text.encode()), "u8") for text in texts), **settings)
        return x

    @staticmethod
    def _texts(graph, texts):
        ends = np.cumsum([0, *map(len, texts)])
        characters = graph.constant(list(b"".join(texts)), "u8")
        return graph.constant(ends[:-1], "i64"), graph.constant(ends[1:], "i64"), characters
