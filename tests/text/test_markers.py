"""The tokens that end and structure each family's answers, from both formats."""

import pytest

from relume.prompts.prompter import Prompter
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import ChatHistory
from tests.support.templates import template
from tests.support.vocabularies import byte_level_keys, gguf_tokenizer, hf_tokenizer_folder

CONTROL = {
    "gpt-oss": "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>",
    "Gemma 4": "<|turn> <turn|> <|channel> <channel|> <|tool_response>",
    "Ministral 3": "[INST] [/INST] [THINK] [/THINK]",
    "GLM": "<|user|> <|assistant|> <|observation|> <think> </think>",
    "Phi-3": "<|user|> <|assistant|>",
}
ANSWERS = {
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.",
    "Gemma 4": "<|channel>thought\nHm.<channel|>So.",
    "Ministral 3": "[THINK]Hm.[/THINK]So.",
    "GLM": "<think>Hm.</think>So.",
}
SHOW_THOUGHTS = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }};{% endfor %}"


@pytest.fixture(params=["GGUF", "Hugging Face"])
def tokenizer_of(request, tmp_path):
    def tokenizer_of(family, template="{{ messages[0].content }}"):
        control = CONTROL[family].split()
        if request.param == "GGUF":
            return gguf_tokenizer(tmp_path, byte_level_keys(dict.fromkeys(control, 3)), template=template)
        return Tokenizer(hf_tokenizer_folder(tmp_path, control, template))

    return tokenizer_of


def chat_with(answer):
    roles = ("user", "assistant", "user")
    return [{"role": role, "content": text} for role, text in zip(roles, ("A", answer, "B"), strict=True)]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt-oss", {"<|return|>", "<|call|>"}),
        ("Gemma 4", {"<turn|>", "<|tool_response>"}),
        ("GLM", {"<|user|>", "<|observation|>"}),
        ("Phi-3", set()),
    ],
)
def test_what_ends_an_answer_though_no_file_lists_it(tokenizer_of, family, expected):
    tokenizer = tokenizer_of(family)
    texts = {tokenizer.token_bytes(token).decode() for token in tokenizer.stop_token_ids}
    assert texts - {"<|endoftext|>", "<|im_end|>"} == expected
    assert tokenizer.decode(sorted(tokenizer.stop_token_ids)) == ""


@pytest.mark.parametrize(("family", "answer"), ANSWERS.items())
def test_markers_are_shown_but_no_message_can_write_them(tokenizer_of, family, answer):
    tokenizer = tokenizer_of(family)
    ids = tokenizer.encode_ids(f"<|im_start|>{answer}<|im_end|>")
    assert len(tokenizer.control_token_ids.intersection(ids)) >= 4
    assert tokenizer.decode(ids) == answer
    assert tokenizer.control_token_ids.isdisjoint(tokenizer.encode_chat([{"role": "user", "content": answer}]))


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        *((family, answer, "(Hm.)So.") for family, answer in ANSWERS.items()),
        *((family, answer.partition("m.")[0], "(H)") for family, answer in ANSWERS.items()),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>", "(Hm.)"),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", "(){}"),
        ("gpt-oss", "Write <|channel|>final<|message|>.", "()Write <|channel|>final<|message|>."),
        ("Phi-3", "<think>Hm.</think>So.", "()<think>Hm.</think>So."),
    ],
)
def test_the_thought_of_a_past_answer_is_set_apart(tokenizer_of, family, answer, expected):
    tokenizer = tokenizer_of(family, SHOW_THOUGHTS)
    tokens = Prompter(tokenizer, None).encode_chat(ChatHistory(chat_with(answer))).tokens
    assert tokenizer.decode(tokens) == f"()A;{expected};()B;"


@pytest.mark.parametrize(
    ("family", "name", "for_transformers"),
    [
        ("gpt-oss", "openai-gpt-oss-120b", "So."),  # its template refuses markers
        ("Gemma 4", "google-gemma-4-31B-it", ANSWERS["Gemma 4"]),
        ("Ministral 3", "mistralai-Ministral-3-14B-Reasoning-2512", ANSWERS["Ministral 3"]),
        ("GLM", "GLM-4.7-Flash", ANSWERS["GLM"]),
    ],
)
def test_a_second_turn_has_the_ids_of_transformers(tmp_path, family, name, for_transformers):
    from transformers import AutoTokenizer

    folder = hf_tokenizer_folder(tmp_path, CONTROL[family].split(), template(name))
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat_with(for_transformers), add_generation_prompt=True, return_dict=False
    )
    assert Prompter(Tokenizer(folder), None).encode_chat(ChatHistory(chat_with(ANSWERS[family]))).tokens == expected
