"""The same chat through each API that the server speaks, and what comes back in one shape."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from relume import SchedulerConfig
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from tests.support.server import HELLO, Actor, hosting, make_tokenizer

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_GAP_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": {"type": "object"}}


def acting(folder, api_key=None):
    """A scripted model that thinks, calls tools and fills gaps."""
    actor = Actor(make_tokenizer(folder, TEMPLATE, MARKERS, _GAP_TOKENS))
    # Where a grammar keeps it from its line, it closes a thought and does not fill the context.
    script, closer = actor.script, np.arange(actor.vocab_size) == actor.tokenizer.encode_ids("</think>")[0]
    actor.script = lambda tokens: np.maximum(script(tokens), 140 * closer)
    return hosting_actor(actor, api_key)


@contextmanager
def hosting_actor(actor, api_key):
    """With a prefix cache and room for a full context."""
    scheduling = SchedulerConfig(num_kv_blocks=256, enable_prefix_caching=True)
    with hosting(Core(actor, Properties(scheduler_config=scheduling, graph_cache_capacity=0)), api_key) as server:
        server.actor = actor
        yield server


@dataclass
class Answer:
    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # their arguments
    cut_short: bool | None = None  # None until the answer has ended
    tokens: tuple = ()  # of the prompt, of its cached part, and of the answer
    error: str = ""


class _Api:
    def ask(self, server, messages=HELLO, *, stream, tokens=300, tools=False, thinks=False):
        _, text = server.exchange(self.path, self.body(messages, stream, tokens, tools, thinks))
        return self.read(text)

    def read(self, text):
        answer, lines = Answer(), (line.removeprefix("data: ") for line in text.splitlines())
        for piece in (json.loads(line) for line in lines if line.startswith("{")):
            if error := piece.get("error"):
                answer.error = error if isinstance(error, str) else error["message"]
            else:
                self.add(piece, answer)
        return answer


class ChatCompletions(_Api):
    path = "/v1/chat/completions"

    def body(self, messages, stream, tokens, tools=False, thinks=False):
        return {"messages": messages, "stream": stream, "max_tokens": tokens, "temperature": 0} | {
            "tools": [{"type": "function", "function": _FUNCTION}] * tools,
            "reasoning_effort": "high" if thinks else "none",
            "stream_options": {"include_usage": True},
        }

    def add(self, piece, answer):
        for choice in piece["choices"]:
            message = choice.get("message") or choice["delta"]
            answer.thought += message.get("reasoning_content", "")
            answer.text += message.get("content") or ""
            answer.calls += [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
            if choice["finish_reason"]:
                answer.cut_short = choice["finish_reason"] == "length"
        if usage := piece["usage"]:
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            answer.tokens = usage["prompt_tokens"], cached, usage["completion_tokens"]


class Responses(_Api):
    path = "/v1/responses"

    def body(self, messages, stream, tokens, tools=False, thinks=False):
        return {"input": messages, "stream": stream, "max_output_tokens": tokens, "temperature": 0} | {
            "tools": [{"type": "function"} | _FUNCTION] * tools,
            "reasoning": {"effort": "high" if thinks else "none"},
        }

    def add(self, piece, answer):
        """A stream's texts are taken from its deltas."""
        answer.thought += piece["delta"] if piece.get("type") == "response.reasoning_text.delta" else ""
        answer.text += piece["delta"] if piece.get("type") == "response.output_text.delta" else ""
        if usage := (response := piece.get("response", piece)).get("usage"):
            answer.cut_short = response["status"] == "incomplete"
            cached = usage["input_tokens_details"]["cached_tokens"]
            answer.tokens = usage["input_tokens"], cached, usage["output_tokens"]
            for item in response["output"]:
                if item["type"] == "function_call":
                    answer.calls.append(json.loads(item["arguments"]))
                elif response is piece:
                    setattr(answer, "text" if item["type"] == "message" else "thought", item["content"][0]["text"])


class Anthropic(_Api):
    path = "/v1/messages"

    def body(self, messages, stream, tokens, tools=False, thinks=False):
        tool = {"name": "weather", "description": _FUNCTION["description"], "input_schema": _FUNCTION["parameters"]}
        return {"messages": messages, "stream": stream, "max_tokens": tokens, "temperature": 0} | {
            "tools": [tool] * tools,
            "thinking": {"type": "adaptive" if thinks else "disabled"},
        }

    def add(self, piece, answer):
        for block in piece.get("content", [piece.get("delta", {})]):
            answer.thought += block.get("thinking", "")
            answer.text += block.get("text", "")
            if "input" in block or "partial_json" in block:
                answer.calls.append(block["input"] if "input" in block else json.loads(block["partial_json"]))
        if usage := piece.get("usage"):
            answer.cut_short = piece.get("delta", piece)["stop_reason"] not in ("end_turn", "tool_use")
            cached = usage["cache_read_input_tokens"]
            answer.tokens = usage["input_tokens"] + cached, cached, usage["output_tokens"]


class Ollama(_Api):
    path = "/api/chat"

    def body(self, messages, stream, tokens, tools=False, thinks=False):
        return {"messages": messages, "stream": stream, "options": {"num_predict": tokens, "temperature": 0}} | {
            "tools": [{"type": "function", "function": _FUNCTION}] * tools,
            "think": thinks,
        }

    def add(self, piece, answer):
        answer.thought += piece["message"].get("thinking", "")
        answer.text += piece["message"]["content"]
        answer.calls += [call["function"]["arguments"] for call in piece["message"].get("tool_calls", ())]
        if piece["done"]:
            answer.cut_short = piece["done_reason"] == "length"
            answer.tokens = piece["prompt_eval_count"], piece["prompt_eval_cached_count"], piece["eval_count"]


APIS = [ChatCompletions(), Responses(), Anthropic(), Ollama()]
