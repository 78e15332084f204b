"""Small chat templates, each with a habit of some published ones."""

from tests.support.tiny_tokenizer import CHAT_TEMPLATE
from tests.support.vocabularies import outside_data

_ANSWER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }} {% endif %}"
_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"


def _system_inside(turn):
    return (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
        f"{{% if {turn} %}}{_TOOLS}{_SYSTEM}{{% endif %}}"
        "{{ m.content | trim }}<|im_end|>\n{% endfor %}" + _ANSWER
    )


TEMPLATES = {
    "ChatML": CHAT_TEMPLATE,
    "system in the first turn": _system_inside("loop.first"),  # as Gemma 3
    "system in the last turn": _system_inside("loop.last"),  # as Mistral Nemo
    "JSON calls": (  # as Qwen2.5
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
        "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}" + _ANSWER
    ),
    "open thought": (  # as Qwen3.5: it also reads parts, writes calls as XML, and leaves out past thoughts
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content.split('</think>')[-1] | trim }}{% else %}{% for part in m.content %}"
        "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}{% for call in m.tool_calls %}<tool_call>\n<function={{ call.function.name }}>"
        "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>{{ value }}</parameter>"
        "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
    ),
}
PUBLISHED = [
    *("GLM-4.7-Flash", "HuggingFaceTB-SmolLM3-3B", "LFM2.5-Instruct", "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"),
    *("Qwen3-Coder", "Qwen3.5-4B", "google-gemma-2-2b-it", "google-gemma-4-31B-it", "openai-gpt-oss-120b"),
    *("ibm-granite-granite-3.3-2B-Instruct", "meta-llama-Llama-3.2-3B-Instruct", "microsoft-Phi-3.5-mini-instruct"),
    *("mistralai-Ministral-3-14B-Reasoning-2512", "mistralai-Mistral-Nemo-Instruct-2407"),
]


def template(name):
    """One of the above, or else a published one. A test of that is skipped where it is not at hand."""
    return TEMPLATES.get(name) or outside_data(f"templates/{name}.jinja").read_text(encoding="utf-8")
