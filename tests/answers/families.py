"""For each family: its tokens, an answer as it writes one, and a small template of our own with that habit."""

from typing import NamedTuple

from tests.support.tiny_tokenizer import CHAT_TEMPLATE

THINK = ("<think>", "</think>")
TOOL_CALL = ("<tool_call>", "</tool_call>")


class Family(NamedTuple):
    call: str  # NAME with the string TEXT as `city` and the number NUMBER as `days`
    published: tuple = ()  # its real templates
    added: tuple = ()
    control: tuple = ()
    thought: str = "<think>Hm.</think>"
    end: str = "<|im_end|>"  # the token that follows its calls

    def says(self, name="weather", text="Oslo", number="2"):
        return self.call.replace("NAME", name).replace("NUMBER", number).replace("TEXT", text)

    @property
    def template(self):
        """It shows the tools, and what the format is known by. It writes no call of the chat."""
        known_by = self.says("probe").replace("city", "x") + "<|start_of_role|>tools<|end_of_role|>" * (self is GRANITE)
        return f"{{# {self.thought} #}}{{% if tools %}}{{{{ tools | tojson }}}}{known_by}{{% endif %}}{CHAT_TEMPLATE}"


_JSON = '{"name": "NAME", "arguments": {"city": "TEXT", "days": NUMBER}}'

QWEN = Family(
    "<tool_call>\n<function=NAME>\n<parameter=city>\nTEXT\n</parameter>\n<parameter=days>\nNUMBER\n</parameter>\n"
    "</function>\n</tool_call>",
    ("Qwen3-Coder", "Qwen3.5-4B"),
    THINK + TOOL_CALL,
)
GLM = Family(
    "<tool_call>NAME<arg_key>city</arg_key><arg_value>TEXT</arg_value>"
    "<arg_key>days</arg_key><arg_value>NUMBER</arg_value></tool_call>",
    ("GLM-4.7-Flash",),
    (*THINK, *TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ("<|user|>", "<|observation|>"),
    end="<|observation|>",
)
GEMMA = Family(
    '<|tool_call>call:NAME{city:<|"|>TEXT<|"|>,days:NUMBER}<tool_call|>',
    ("google-gemma-4-31B-it",),
    control=(
        *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>"),
        *("<|channel>", "<channel|>", "<|turn>", "<turn|>"),
    ),
    thought="<|channel>thought\nHm.\n<channel|>",
    end="<|tool_response>",
)
HARMONY = Family(
    '<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"city": "TEXT", "days": NUMBER}',
    ("openai-gpt-oss-120b",),
    control=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"),
    thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    end="<|call|>",
)
LFM = Family(
    '<|tool_call_start|>[NAME(city="TEXT", days=NUMBER)]<|tool_call_end|>',
    ("LFM2.5-Instruct",),
    control=("<|tool_call_start|>", "<|tool_call_end|>"),
)
GRANITE = Family(f"<|tool_call|>[{_JSON}]", ("ibm-granite-granite-3.3-2B-Instruct",), control=("<|tool_call|>",))
NEMOTRON = Family(f"<TOOLCALL>[{_JSON}]</TOOLCALL>")
MINISTRAL = Family(
    '[TOOL_CALLS]NAME[ARGS]{"city": "TEXT", "days": NUMBER}',
    ("mistralai-Ministral-3-14B-Reasoning-2512",),
    control=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    thought="[THINK]Hm.[/THINK]",
)
HERMES = Family(f"<tool_call>\n{_JSON}\n</tool_call>", ("Qwen-Qwen3-0.6B",), THINK + TOOL_CALL)

FAMILIES = {name: each for name, each in list(globals().items()) if isinstance(each, Family)}
