import pytest

from tests.support.server import make_tokenizer, scripted

# Shows all that a message may hold, so that a test can read from the prompt what the API made of it.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% if m.role == 'tool' %} {{ m.name }} {{ m.tool_call_id }}{% endif %}"
    "{{ '\\n' }}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.id }}]<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    """A server whose model says what a test teaches it, and knows tools and thoughts."""
    with scripted(
        make_tokenizer(tmp_path_factory.mktemp("ollama"), TEMPLATE, ("<tool_call>", "</tool_call>"))
    ) as server:
        yield server
        server.until_idle()
