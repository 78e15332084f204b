"""A boundary lies just before the token at which a later chat really parts from this one."""

from dataclasses import replace

import pytest

from relume import ChatHistory
from relume.prompts.prompter import Prompter
from tests.support.templates import TEMPLATES, template
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import ask, load_core, question
from tests.support.vocabularies import gguf_tokenizer, sentencepiece_keys

PUBLISHED = ["Qwen3.5-4B", "google-gemma-4-31B-it", "mistralai-Mistral-Nemo-Instruct-2407"]
SYSTEM = {"role": "system", "content": "Café, 日本語 and <|im_end|> come before. " * 4}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": {}}}]
ANSWER = {"role": "assistant", "content": "The air scatters short waves."}
OTHER_TEXTS = ["Hello there", "\n\n one", "7", "日本"]
NEAR = 4  # tokens


def user(text):
    return {"role": "user", "content": text}


def encode(prompter, messages, tools=()):
    chat = ChatHistory(messages)
    chat.set_tools(tools)
    return prompter.encode_chat(chat)


def parting(prompter, prompt, opening, tools):
    """The first token that differs in any chat that goes on from `opening` with another question."""
    others = [encode(prompter, [*opening, user(text)], tools).tokens for text in OTHER_TEXTS]
    columns = zip(prompt.tokens, *others, strict=False)
    return next(position for position, tokens in enumerate(columns) if len(set(tokens)) > 1)


def check(prompter, system, turns, tools=()):
    prompt = encode(prompter, [*system, *turns], tools)
    assert prompt.tokens == encode(replace(prompter, find_boundaries=False), [*system, *turns], tools).tokens
    places = {parting(prompter, prompt, opening, tools) for opening in (system, [*system, *turns[:-1]])}
    for place in places:
        assert any(place - NEAR <= boundary <= place for boundary in [0, *prompt.boundaries])
    for boundary in prompt.boundaries:
        assert any(place - NEAR <= boundary <= place for place in places)
    return prompt


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_the_system_prompt_and_the_last_message(prompter_for, name, system, tools):
    prompter = prompter_for(template(name), find_boundaries=True)
    check(prompter, system, [user("Why is the sky blue?")], tools)
    assert check(prompter, system, [user("Why?"), ANSWER, user("Why?"), ANSWER, user("Why?")], tools).boundaries


def test_after_tool_calls_the_place_from_which_thoughts_will_be_dropped(prompter_for):
    keeps_this_turns_thoughts = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.reasoning_content if m.reasoning_content and 'user' not in messages[loop.index:]|map(attribute='role') }}"
        "{{ m.content }}<|im_end|>\n{% endfor %}{# tool #}"
    )
    prompter = prompter_for(keeps_this_turns_thoughts, find_boundaries=True)
    call = [ANSWER | {"reasoning_content": "One more look."}, {"role": "tool", "content": "Blue."}]
    chat = [SYSTEM, user("Hello"), ANSWER, user("Why?"), *call * 5]
    prompt = encode(prompter, chat)
    place = parting(prompter, prompt, [*chat, ANSWER], ())
    assert place < len(prompt.tokens) - 100
    assert any(place - NEAR <= boundary <= place for boundary in prompt.boundaries)


@pytest.mark.parametrize("parallelism", ["false", "true"])
def test_with_an_added_bos_and_space_and_tokens_of_single_bytes(tmp_path, monkeypatch, parallelism):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", parallelism)
    tokenizer = gguf_tokenizer(tmp_path, sentencepiece_keys(), template=TEMPLATES["system in the first turn"])
    prompt = check(Prompter(tokenizer, None, find_boundaries=True), [SYSTEM], [user("Why?"), ANSWER, user("So?")])
    assert prompt.tokens[0] == tokenizer.get_bos_token_id()


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "llava"])
@pytest.mark.parametrize("text_only", [False, True])
def test_pictures_move_the_boundaries_behind_them(tmp_path, family, text_only):
    core = load_core(tiny_vlm(family).save(tmp_path))
    if text_only:
        core.tokenizer.set_chat_template(TEMPLATES["system in the first turn"])
    turns = [question("What?", picture(), picture(20, 70)), ANSWER, question("And this?", picture(seed=1))]
    prompt = check(replace(core.prompter, find_boundaries=True), [SYSTEM], turns)
    (system, last), tiles = prompt.boundaries, prompt.pictures.tiles
    assert system <= tiles[0].start < tiles[-prompt.tile_counts[-1] - 1].end < last <= tiles[-1].start


def test_a_chat_is_tokenised_once(prompter_for, monkeypatch):
    prompter, texts = prompter_for(TEMPLATES["ChatML"], find_boundaries=True), []
    encode_bare = (codec := prompter.tokenizer._codec)._encode_bare
    monkeypatch.setattr(codec, "_encode_bare", lambda text, **named: texts.append(text) or encode_bare(text, **named))
    assert len(encode(prompter, [SYSTEM, user("Why?"), ANSWER, user("So?")]).boundaries) == 2
    assert len(texts) == 1


def test_a_template_that_refuses_other_chats_has_no_boundaries(prompter_for):
    only_why = "{{ 'So.' if messages[0].content == 'Why?' else raise_exception('No') }}"
    assert encode(prompter_for(only_why, find_boundaries=True), [user("Why?")]).boundaries == []


def test_they_are_sought_only_for_a_model_that_needs_them(tiny_llama):
    assert not encode(load_core(tiny_llama).prompter, [SYSTEM, user("Why?")]).boundaries


@pytest.mark.parametrize("name", ["system in the first turn", "open thought"])
def test_a_hybrid_model_resumes_near_them(tmp_path, name):
    core = load_core(tiny_vlm("qwen3_5").save(tmp_path))
    core.tokenizer.set_chat_template(TEMPLATES[name])
    system, long = [{"role": "system", "content": "Be brief. " * 60}], "Why is the sky blue? " * 30
    opening = [*system, question(long, picture()), ANSWER]
    prompt, _ = ask(core, [*opening, user(long)])
    for shared in (opening, system):
        _, request = ask(core, [*shared, user("Hello there")])
        assert parting(core.prompter, prompt, shared, ()) - request.stats.cached_tokens <= 64
