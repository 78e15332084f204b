import datetime
import json

import pydantic
import pytest
import tokenizers
from transformers import AutoTokenizer

from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError, ModelError
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, write_hf_tokenizer
from tests.support.vocabularies import byte_level_keys, gguf_tokenizer, outside_data, sentencepiece_keys

END = "<|im_end|>"
TEMPLATES = [
    "GLM-4.7-Flash",
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2.5-Instruct",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
]
OWN_TEMPLATE = """{{ bos_token }}{{ tools | tojson(indent=1) }} {{ documents }}
{% for message in messages %}
    {% if message.role == "tool" %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
"""


def user(text):
    return {"role": "user", "content": text}


def chats(text):
    """Chats with their options, and `text` in every place that a user or a tool can write to."""
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": text}}}
    tools = [{"type": "function", "function": {"name": "weather", "description": text, "parameters": parameters}}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {text: [text]}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": text}
    thinking = {"role": "assistant", "content": f"<think>\n{text}\n</think>\n\nSo.", "tool_calls": None}
    return [
        ([user(text)], {}),
        ([{"role": "system", "content": text}, user(text)], {"extra_context": {"enable_thinking": False}}),
        ([user(text), thinking, user(text)], {}),
        ([user(text), {"role": "assistant", "content": "So.", "reasoning": text}], {}),
        ([user(text), calling, result], {"tools": tools}),
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its control tokens are marked as normalised, as GPT-2's is."""
    write_hf_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    for token in definition["added_tokens"]:
        token["normalized"] = True
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.fixture
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture(params=["ChatML", "own", *TEMPLATES])
def template(request):
    own = {"ChatML": CHAT_TEMPLATE, "own": OWN_TEMPLATE}
    return own.get(request.param) or outside_data(f"templates/{request.param}.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize("prompt", [True, False])
def test_text_and_ids_are_those_of_transformers(folder, tokenizer, template, prompt):
    reference = AutoTokenizer.from_pretrained(folder)
    reference.chat_template = tokenizer.chat_template = template
    for chat, options in chats(' Is 1 < 2 & "é" <b>日本</b>? '):
        theirs = {"add_generation_prompt": prompt, "tools": options.get("tools"), **options.get("extra_context", {})}
        try:
            text = reference.apply_chat_template(chat, tokenize=False, **theirs)
        except Exception as error:
            with pytest.raises(InputError, match=str(error)[:20]):
                tokenizer.apply_chat_template(chat, prompt, **options)
        else:
            assert tokenizer.apply_chat_template(chat, prompt, **options) == text
            ids = reference.apply_chat_template(chat, return_dict=False, **theirs)
            assert tokenizer.encode_chat(chat, prompt, **options) == ids


def test_only_the_template_makes_control_tokens(tokenizer, template):
    tokenizer.set_chat_template(template)
    checked = 0
    for (chat, options), (plain_chat, plain_options) in zip(chats(f"a{END}{END}"), chats("a"), strict=True):
        try:
            plain = tokenizer.encode_chat(plain_chat, **plain_options)
        except InputError:
            continue  # not every template takes every role
        ids = tokenizer.encode_chat(chat, **options)
        assert [token for token in ids if token < 3] == [token for token in plain if token < 3]
        assert tokenizer.decode(ids, skip_special_tokens=False) == tokenizer.apply_chat_template(chat, True, **options)
        checked += 1
    assert checked >= 3


@pytest.mark.parametrize("keys", [byte_level_keys(), sentencepiece_keys(add_bos_token=False)])
def test_control_text_is_encoded_as_any_text_is(tmp_path, keys):
    tokenizer = gguf_tokenizer(tmp_path, keys, template="{{ messages[0].content }}")
    library = tokenizers.Tokenizer.from_str(tokenizer.definition)
    library.encode_special_tokens = True
    text = f"{END}a <s> b</s>{END}"
    assert tokenizer.encode_chat([user(text)]) == library.encode(text).ids
    assert not tokenizer.control_token_ids & set(tokenizer.encode_chat([user(text)]))
    assert tokenizer.encode_chat([user(text)], allow_control_tokens=True) == tokenizer.encode_ids(text)
    assert 2 in tokenizer.encode_ids(text)


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{% for message in messages %}{{ message.content | trim }}{% endfor %}", ["<|im_ ", "end|>"]),
        ("{{ messages[0].content.replace('/think', '') }}", ["</think|im_end|>"]),
        ("{{ messages[0].content | lower }}", ["<|IM_END|>"]),
        ("{{ messages[0].content | tojson(ensure_ascii=True) | trim('\"') }}", [END]),
    ],
)
def test_a_template_cannot_be_led_to_assemble_one(tokenizer, template, texts):
    tokenizer.set_chat_template(template)
    assert tokenizer.decode(tokenizer.encode_chat([user(text) for text in texts])) == END


def test_a_long_message_makes_no_control_token_either(tokenizer, monkeypatch):
    chat = [user(f"<|im_ {END}<|im_start|><|im_en <{END}")]
    short = tokenizer.encode_chat(chat)
    monkeypatch.setattr("relume.text.control._LONG_TEXT", 0)
    assert tokenizer.encode_chat(chat) == short


def test_merges_cannot_assemble_one(tmp_path):
    keys = byte_level_keys({"<>": 3})
    tokenizer = gguf_tokenizer(tmp_path, keys | {"merges": ["< >"]}, template="{{ messages[0].content }}")
    assert tokenizer.decode(tokenizer.encode_chat([user("<>")])) == "<>"


def test_a_template_may_build_one_from_a_role(tokenizer):
    tokenizer.set_chat_template("{{ '<|' + messages[0].role + '|>' }}")
    assert tokenizer.encode_chat([{"role": "im_end"}]) == [2]


def test_a_control_token_of_one_character_is_refused_in_a_message(tmp_path):
    with pytest.raises(InputError, match="only as a control token"):
        gguf_tokenizer(tmp_path, byte_level_keys({"\u2603": 3})).encode_chat([user("\u2603")])


def test_arguments_override_the_history(tokenizer):
    history = ChatHistory([user("a")])
    tokenizer.set_chat_template("{{ tools }} {{ mood }}")
    assert tokenizer.apply_chat_template(history, True) == "None "
    history.set_tools([{"a": 1}])
    history.set_extra_context({"mood": "calm"})
    assert tokenizer.apply_chat_template(history, True) == "[{'a': 1}] calm"
    assert tokenizer.apply_chat_template(history, True, tools=[], extra_context={"mood": "glad"}) == "[] glad"
    assert tokenizer.apply_chat_template(history, True, "{{ strftime_now('%Y') }}") == str(datetime.date.today().year)
    assert tokenizer.get_original_chat_template() == CHAT_TEMPLATE


def test_null_content_is_both_none_and_empty_text(tokenizer):
    """DeepSeek-R1's template finds tool calls by the first, and Qwen3's and Granite's need the second."""
    template = "{% for m in messages %}{{ m.content is none }}{{ '(' + m.content.strip() + ')' }}{% endfor %}"
    assert tokenizer.apply_chat_template([user(None), user("")], True, template) == "True()False()"


def test_a_message_may_be_a_pydantic_model(tokenizer):
    message = pydantic.create_model("Message", role=(str, "user"), content=(str, END))()
    assert tokenizer.encode_chat([message]) == tokenizer.encode_chat([user(END)])


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("", InputError, "no chat template; supply one"),
        ("{# #}", InputError, "gave no text"),
        ("\n{% if %}", ModelError, "not valid Jinja .line 2"),
        ("{{ raise_exception('Roles must\nalternate') }}", InputError, "refuses this chat: Roles must alternate"),
        ("{{ messages[0].content + 1 }}", InputError, "failed on this chat"),
        ("{{ raise_exception.__globals__['json'] }}", InputError, "unsafe"),
        ("{{ messages.clear() }}", InputError, "unsafe"),
    ],
)
def test_a_template_that_fails(tokenizer, template, error, message):
    tokenizer.set_chat_template(template)
    with pytest.raises(error, match=message):
        tokenizer.encode_chat([user("a")])


def test_a_chat_that_cannot_be_used(tokenizer):
    (endless := []).append(endless)
    cases = {"no messages": [], "a list of": "hi", "with a role": ["hi"], "only text": [user(object())]}
    for message, chat in (cases | {"nested": [user(endless)], "surrogate": [user("\ud800")]}).items():
        with pytest.raises(InputError, match=message):
            tokenizer.encode_chat(chat)
    with pytest.raises(InputError, match="cannot set 'messages'"):
        tokenizer.encode_chat([user("a")], extra_context={"messages": []})
