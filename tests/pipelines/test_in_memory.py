"""Exported models and tokenizers that a program has decrypted."""

import numpy as np
import pytest
import tokenizers

import relume
from relume import ConfigError, LLMPipeline, ModelError
from relume.sources import memory
from tests.support.logits import distance, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, tokenizer_json
from tests.support.tiny_traces import TokenizerTrace, Trace, in_memory

TOKENS = np.random.default_rng(0).integers(5, 380, 40).tolist()  # more than a window
FACTORS = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 6.0]}
LONG_ROPE = {"rope_scaling": {"type": "longrope", "attention_factor": 1.2, **FACTORS}, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"original_max_position_embeddings": 32, "max_position_embeddings": 256}
WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
BYTE_LEVEL = [
    ("SpecialTokensSplit", {}, r"(\<\|im_start\|\>|\<\|im_end\|\>|\<\|endoftext\|\>)"),
    ("RegexSplit", {"behaviour": "isolate"}, WORDS),
]
TEXTS = ["Hello  world, it's 1234\n\n", " é 日本 <|im_end|>x", "a</s>  b<s> ab", ""]


def byte_level(steps=BYTE_LEVEL):
    return TokenizerTrace(tokenizer_json(), steps, eos_token_id=2, chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def tokenizer():
    return relume.Tokenizer(*byte_level().arguments())


@pytest.fixture(scope="module")
def llama():
    return in_memory(Trace(tiny_model()).graph)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"rms_norm_eps": 0.1}), ("mistral", {}), ("qwen2", {}), ("qwen3", {}), ("phi3", LONG_ROPE)],
)
def test_the_graph_gives_the_config(family, changes, tmp_path, tokenizer):
    model = tiny_model(family, **changes)
    expected = transformers_logits(load_transformers(model.save(tmp_path)), TOKENS)
    source = memory.text_model(*in_memory(Trace(model).graph), 256)
    source.files["tokenizer.json"] = tmp_path / "tokenizer.json"
    assert distance(relume_logits(source, TOKENS), expected) < 0.02


@pytest.mark.parametrize(
    ("step", "other", "named"),
    [
        ("add", lambda self, x, change: self.step("Add", x, self.step("Multiply", change, 0.2)), "Multiply"),
        ("activate", lambda self, x: self.step("Gelu", x), "unexpected"),
        ("scale", lambda self: 0.1, "ScaledDotProductAttention"),
        ("turn", lambda self, x: x, "MatMul"),
        ("slice", lambda self, x, start, stop: self.step("Slice", x, start, stop, 2, -1), "Slice"),
        ("within_window", lambda self, k, q: self.step("GreaterEqual", k, self.step("Add", q, -24)), "Add"),
        ("within_window", lambda self, k, q: self.step("Equal", *(self.step("Divide", n, 8) for n in (k, q))), "Div"),
    ],
)
def test_a_family_that_only_has_llamas_names_is_refused(step, other, named, tokenizer):
    graph = type("Other", (Trace,), {step: other})(tiny_model("mistral")).graph
    with pytest.raises(ModelError, match=f"{named}.*give the path of a folder"):
        LLMPipeline(*in_memory(graph), tokenizer)


def test_a_matrix_under_another_name_is_refused(llama, tokenizer):
    xml, weights = llama
    with pytest.raises(ModelError, match=r"no matrix 'self_attn\.k_proj"):
        LLMPipeline(
            xml.replace("model.layers.0.self_attn.k_proj", "other.layers.0.self_attn.k_proj"), weights, tokenizer
        )


def test_a_family_whose_tower_is_not_run_is_refused(llama, tokenizer, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    with pytest.raises(ModelError, match="does not run this family's vision tower"):
        relume.VLMPipeline({"language": llama, "text_embeddings": llama}, tokenizer, tmp_path)


def test_it_answers_as_the_folder_does_and_writes_nothing(llama, tokenizer, tmp_path, caplog):
    config, (xml, weights) = relume.GenerationConfig(max_new_tokens=6), llama
    expected = LLMPipeline(tiny_model().save(tmp_path / "model")).generate("Hello", config)
    caches = {"CACHE_DIR": str(tmp_path / "cache"), "CACHE_ENCRYPTION_CALLBACKS": [bytes, bytes]}
    with LLMPipeline(xml, relume.Tensor(weights), tokenizer, "CPU", config, prompt_cache="auto", **caches) as pipe:
        assert pipe.generate("Hello") == expected
    assert not (tmp_path / "cache").exists()
    assert "not cached" in caplog.text
    assert LLMPipeline(xml, weights=weights.tobytes(), tokenizer=tokenizer).generate("Hello", config) == expected


def test_mistakes_are_named_and_show_nothing_of_the_model(llama, tokenizer):
    xml, weights = llama
    for arguments, keywords, error, message in [
        ((xml, weights), {}, ConfigError, "give a Tokenizer"),
        ((xml, weights, tokenizer), {"prompt_cache": True}, ConfigError, "no prompt cache"),
        ((xml,), {"tokenizer": tokenizer}, ModelError, r"content of its \.bin"),
        ((xml, np.zeros(4), tokenizer), {}, ModelError, "uint8"),
        ((xml, weights[:999], tokenizer), {}, ModelError, "cut off"),
        (("secret, with the wrong key", weights, tokenizer), {}, ModelError, "not a valid graph"),
    ]:
        with pytest.raises(error, match=message) as raised:
            LLMPipeline(*arguments, **keywords)
        assert "secret" not in str(raised.value)
    with pytest.raises(ModelError, match=r"^only LLMPipeline and Tokenizer take"):
        relume.ContinuousBatchingPipeline(xml)


def test_a_byte_level_tokenizer(tokenizer):
    original = tokenizers.Tokenizer.from_str(tokenizer_json())
    for text in TEXTS:
        assert tokenizer.encode_ids(text) == (ids := original.encode(text).ids)
        assert tokenizer.decode_ids(ids) == original.decode(ids)
    assert (tokenizer.get_eos_token(), tokenizer.chat_template) == ("<|im_end|>", CHAT_TEMPLATE)


@pytest.mark.parametrize("scheme", ["legacy", "first", "always"])
def test_a_sentencepiece_tokenizer(scheme):
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary, merges = {text: at for at, text in enumerate(tokens)}, [("▁", "a"), ("▁a", "b")]
    original = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    original.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    original.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    if scheme == "legacy":
        normalizers = tokenizers.normalizers
        original.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        original.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    def rule(*texts):
        return "RegexNormalization", {}, *texts

    added, spaces = ("SpecialTokensSplit", {}, r"(\<\/s\>)(?:\s*)|(\<s\>)"), rule(" ", "▁")
    steps = {
        "legacy": [added, rule(r"(?:^)([\s\S])", "▁$1"), spaces],
        "first": [rule(r"(^)((?!\<s\>|\<\/s\>| |$)|(?=[\r\n\t\f\v]))", "▁$2"), added, spaces],
        "always": [added, spaces, rule("(^)([^▁])", "▁$2")],
    }
    decoding = [rule("▁", " "), ("ByteFallback", {}), rule("^ ", "")]
    ours = relume.Tokenizer(*TokenizerTrace(original.to_str(), steps[scheme], decoding, prefix=[0]).arguments())
    assert [ours.encode_ids(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
    assert ours.decode(ours.encode_ids("ab é")) == "ab é"


@pytest.mark.parametrize("step", [("CaseFold", {}), ("RegexNormalization", {}, "a", "b"), ("RegexSplit", {}, "a")])
def test_a_tokenizers_unknown_step_is_refused(step):
    with pytest.raises(ModelError, match=f"'{step[0]}' node.*tokenizer.json"):
        relume.Tokenizer(*byte_level([*BYTE_LEVEL, step]).arguments())


def test_another_kind_of_tokenizer_is_refused():
    xml, *others = byte_level().arguments()
    with pytest.raises(ModelError, match="'SentencepieceTokenizer' node"):
        relume.Tokenizer(xml.replace("BPETokenizer", "SentencepieceTokenizer"), *others)
    with pytest.raises(ConfigError, match="those of the detokenizer"):
        relume.Tokenizer(xml, others[0])
