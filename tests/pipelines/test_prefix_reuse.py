"""A long chat with a hybrid or windowed model computes little again, and gets the answers of a cold start."""

import numpy as np
import pytest

import relume
from relume.engine.cache.index import shared_length
from tests.support.tiny_models import tiny_model

# As Qwen3.5's, it opens a thought that it leaves out of the history.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)
# As Gemma's and Mistral's, it has no turn for the system prompt, and nothing but an answer ends in a stop token.
MERGING = (
    "{% for m in messages %}{% if m.role == 'system' %}[INST] {{ m.content }} {% elif m.role == 'user' %}"
    "{{ '[INST] ' if loop.index > 2 }}{{ m.content }} [/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
WORDS = ["the", "sky", "blue", "light", "fox", "dog", "sun", "small", "model", "mind"]


def text(words, seed):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("family", "template"), [("qwen3_5_text", THINKING), ("gemma2", MERGING)], ids=["hybrid", "windowed"]
)
def test_at_most_64_tokens_before_the_first_that_differs_are_computed_again(family, template, tmp_path):
    folder = tiny_model(family, max_position_embeddings=16384).save(tmp_path)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    pipe, prompts = relume.LLMPipeline(folder, threads=1), []
    tokenizer = pipe.get_tokenizer()

    def ask(messages, pipe=pipe):
        return pipe.generate(relume.ChatHistory(messages), max_new_tokens=20, ignore_eos=True)

    def redone(messages):
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompts.append(tokenizer.encode_ids(rendered, add_special_tokens=False))
        shared = max((shared_length(prompts[-1], earlier) for earlier in prompts[:-1]), default=0)
        result = ask(messages)
        assert result.perf_metrics.get_num_input_tokens() == len(prompts[-1])
        return shared - result.perf_metrics.num_cached_tokens, result

    system, question = said("system", text(600, 0)), text(300, 1)
    history = [system] + [said(["user", "assistant"][turn % 2], text(60, turn + 2)) for turn in range(60)]
    _, first = redone([*history, said("user", question)])
    assert len(prompts[0]) >= 8000
    later = {
        "the next turn": [*history, said("user", question), said("assistant", first.texts[0]), said("user", "Why?")],
        "no thought": [*history, said("user", question), said("assistant", "Hm.</think>Yes."), said("user", "Why?")],
        "a new ending": [*history, said("user", question[:-20] + "?")],
        "a new middle": [*history, said("user", question[:700] + "?" + question[700:])],
        "another question": [*history, said("user", "Who?")],
        "a new chat": [system, said("user", "Hello")],
    }
    results = {name: redone(messages) for name, messages in later.items()}
    assert {name: count for name, (count, _) in results.items() if count > 64} == {}
    cold = relume.LLMPipeline(folder, threads=1, scheduler_config=relume.SchedulerConfig())
    for name in ("a new middle", "a new chat"):
        warm, expected = results[name][1], ask(later[name], cold)
        assert (warm.texts, warm.scores) == (expected.texts, expected.scores)
