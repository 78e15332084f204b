"""Small chat templates, each strict in the ways of some published ones."""

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_CALLS = "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}"


def _template(turn, before=""):
    return f"{_TOOLS}{before}{{% for m in messages %}}<{{{{ m.role }}}}>{turn}</>\n{{% endfor %}}<assistant>"


def _refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused.') }}}}{{% endif %}}"


def _only(condition, text="{{ m.content }}"):
    return f"{{% if {condition} %}}{text}{{% endif %}}"


_SAID = "{{ m.content }}" + _CALLS
_LATE_SYSTEM = "m.role == 'system' and not loop.first"
_NO_SYSTEM_YET = "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
_IN_TURN_BUT_FOR_CALLS = (
    _NO_SYSTEM_YET
    + "{% for m in rest if m.role != 'tool' and m.tool_calls is undefined %}"
    + _refuse("m.role != loop.cycle('user', 'assistant')")
    + "{% endfor %}"
)

STRICT_TEMPLATES = {
    "takes all": _template(_SAID),
    "no system, no tools, in turn": (  # as Gemma 2
        "{% for m in messages %}"
        + _refuse("m.role != loop.cycle('user', 'assistant')")
        + "<{{ m.role }}>{{ m.content + '</>' }}{% endfor %}<assistant>"
    ),
    "drops later system messages, calls and all but text": _template(  # as SmolLM3
        _only(f"m.content is string and not ({_LATE_SYSTEM})")
    ),
    "gathers system messages at the top": _template(  # as DeepSeek
        _only("m.role != 'system'", _SAID), "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    ),
    "one call a turn, without text": _template(  # as Llama 3
        _refuse("'tool_calls' in m and m.tool_calls | length != 1") + _only("'tool_calls' not in m") + _CALLS
    ),
    "first call only, no stray results": _template(  # as gpt-oss
        _refuse("m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))")
        + _refuse("m.tool_calls and m.content and m.thinking")
        + _only("loop.first or m.role not in ('system', 'developer')")
        + _only("m.tool_calls", "<call>{{ m.tool_calls[0].function | tojson }}")
    ),
    "system first, a question, objects": _template(  # as Qwen3.5
        _refuse(_LATE_SYSTEM)
        + "{{ m.content }}{% for call in m.tool_calls %}<call>{{ call.function.name }}"
        + "{% for name, value in call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %}{% endfor %}",
        "{% for m in messages if m.role == 'user' and not m.content.startswith('<tool_response>') %}{% else %}"
        + _refuse("true")
        + "{% endfor %}",
    ),
    "arguments as text": _template(  # as DeepSeek
        "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}"
    ),
    "in turn but for calls, nothing empty": _template(  # as Ministral 3
        _refuse("m.role == 'assistant' and not (m.content or m.tool_calls)") + _SAID, _IN_TURN_BUT_FOR_CALLS
    ),
    "short ids, system in the last turn": _template(  # as Mistral Nemo
        _only("loop.last and m.role == 'user' and messages[0].role == 'system'", "{{ messages[0].content }}\n\n")
        + _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + "{% for call in m.tool_calls %}"
        + _refuse("call.id | length != 9")
        + "<call {{ call.id }}>{{ call.function | tojson }}{% endfor %}{{ m.tool_call_id }}"
        + _only("m.role != 'system' and not m.tool_calls"),
        _IN_TURN_BUT_FOR_CALLS,
    ),
}
