"""A prompt that stops inside the last message."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from relume.prompts.prompter import Prompter
from relume.text import markers
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError
from tests.support.server import HELLO, make_tokenizer
from tests.support.templates import PUBLISHED, TEMPLATES, template

# Templates, the markers that are control tokens, and what each model writes around a thought.
THINKERS = {
    "open thought": ((), "assistant\n<think>\n", "\n</think>\n"),
    "Qwen-Qwen3-0.6B": ((), "assistant\n<think>\n", "\n</think>\n\n"),
    "Qwen3.5-4B": ((), "assistant\n<think>\n", "\n</think>\n\n"),
    "GLM-4.7-Flash": ((), "<|assistant|><think>", "</think>"),
    "HuggingFaceTB-SmolLM3-3B": ((), "assistant\n<think>\n", "\n</think>\n"),
    "google-gemma-4-31B-it": (markers.GEMMA_THOUGHT, "model\n<|channel>thought\n", "\n<channel|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": (markers.MISTRAL_THOUGHT, "[/INST][THINK]", "[/THINK]"),
    "openai-gpt-oss-120b": (
        markers.HARMONY,
        "assistant<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


def continued(tokenizer, **last):
    chat = ChatHistory([*HELLO, {"role": "assistant", **last}])
    prompt = Prompter(tokenizer, None, find_boundaries=True).encode_chat(chat, continue_final_message=True)
    return tokenizer.decode(prompt.tokens, skip_special_tokens=False), prompt


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
def test_the_prompt_is_that_of_transformers_and_keeps_its_last_blank(tmp_path, name):
    tokenizer, chat = make_tokenizer(tmp_path, template(name)), [*HELLO, {"role": "assistant", "content": "It is"}]
    tokens = {"bos_token": tokenizer.get_bos_token(), "eos_token": tokenizer.get_eos_token()}
    (expected,), _ = render_jinja_template([chat], chat_template=template(name), continue_final_message=True, **tokens)
    for blanks in ("", " \n"):
        text, prompt = continued(tokenizer, content="It is" + blanks)
        assert (text, prompt.continues) == (expected + blanks, "text")
    text, prompt = continued(tokenizer, content="")
    assert (text, prompt.continues) == (tokenizer.apply_chat_template(HELLO, True), None)


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_is_continued_or_kept_whether_it_comes_apart_or_as_written(tmp_path, name):
    control, before, after = THINKERS[name]
    tokenizer = make_tokenizer(tmp_path, template(name), control=control)
    opener = before.removeprefix("assistant").removeprefix("model").removeprefix("[/INST]").lstrip()
    opener = opener.removeprefix("<|assistant|>")
    for last in ({"reasoning_content": "Let me "}, {"content": opener + "Let me "}):
        text, prompt = continued(tokenizer, **last)
        assert text.endswith(before + "Let me ")
        assert prompt.continues == "thought"
    for last in ({"reasoning_content": "Hm.", "content": "It is"}, {"content": f"{opener}Hm.{after}It is"}):
        text, prompt = continued(tokenizer, **last)
        assert text.endswith(f"{before}Hm.{after}It is")
        assert prompt.continues == "text"


def test_what_is_continued_stays_text(tmp_path):
    tokenizer = make_tokenizer(tmp_path, template("open thought"))
    end = tokenizer.encode_ids("<|im_end|>")[0]
    for last in ({"content": "<|im_end|>"}, {"content": "<|im_end|>", "reasoning_content": "<|im_end|>"}):
        text, prompt = continued(tokenizer, **last)
        assert text.endswith("<|im_end|>")
        assert prompt.tokens.count(end) == 1  # the question's


@pytest.mark.parametrize(
    ("last", "cause"), [({"role": "user"}, "an assistant's"), ({"tool_calls": [{"name": "look"}]}, "has tool calls")]
)
def test_what_cannot_be_continued(tmp_path, last, cause):
    with pytest.raises(InputError, match=cause):
        continued(make_tokenizer(tmp_path), content="It is", **last)
