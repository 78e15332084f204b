"""Requests that are costly to parse, prepare or refuse, for soak.py."""

import base64
import io
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from PIL import Image

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]


def _chat(content: Any = "Hi", **fields: Any) -> tuple[str, dict[str, Any]]:
    return CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields


def _response(given: Any = "Hi", **fields: Any) -> tuple[str, dict[str, Any]]:
    return "/v1/responses", {"input": given, "max_output_tokens": 4} | fields


def _message(content: Any = "Hi", **fields: Any) -> tuple[str, dict[str, Any]]:
    return "/v1/messages", _chat(content, **fields)[1]


def _ollama(route: str, **fields: Any) -> tuple[str, dict[str, Any]]:
    return f"/api/{route}", {"options": {"num_predict": 4}, "stream": False} | fields


def _schema(schema: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return _chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def _chain(links: int) -> dict[str, Any]:
    definitions = {f"d{link}": {"type": "array", "items": {"$ref": f"#/$defs/d{link + 1}"}} for link in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"type": "null"}}}


def _blank_picture(side: int) -> list[dict[str, Any]]:
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}]


KINDS: dict[str, Callable[[], tuple[str, dict[str, Any]]]] = {
    "a chain of references": lambda: _schema(_chain(1500)),
    "optional properties": lambda: _schema({"properties": {f"p{key}": {"type": "null"} for key in range(8000)}}),
    "a list of mistakes": lambda: _chat(modalities=[1] * 400_000),
    "an object of mistakes": lambda: _chat(logit_bias={f"x{key}": "y" for key in range(200_000)}),
    "empty lists": lambda: _chat(metadata=[[]] * 2**20),
    "empty parts": lambda: _chat([{"type": "text", "text": ""}] * 20_000),
    "unknown fields": lambda: _chat(**{f"field{key}": 1 for key in range(100_000)}),
    "a long text": lambda: _chat("word " * 400_000),
    "token ids": lambda: (COMPLETE, {"prompt": [1000] * (2**21 + 1)}),
    "a large picture": lambda: _chat(_blank_picture(6000)),
    "thoughts to join": lambda: _response(
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "a" * 500}]}] * 4096
    ),
    "nested tools": lambda: _response(
        tools=[{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "t"}] * 512}] * 128
    ),
    "metadata": lambda: _response(metadata={f"k{key}": "v" for key in range(200_000)}),
    "empty blocks": lambda: _message([{"type": "text", "text": ""}] * 20_000),
    "a long text to count": lambda: _message("word " * 400_000),
    "a chain in a tool": lambda: _message(tools=[{"name": "f", "input_schema": _chain(1500), "strict": True}]),
    "results without ids": lambda: _ollama(
        "chat",
        messages=[
            {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 4096},
            *[{"role": "tool", "tool_name": "g"}] * 4095,
        ],
    ),
    "unknown options": lambda: _ollama("chat", messages=HELLO, options={f"o{key}": 1.0 for key in range(200_000)}),
    "a long context": lambda: _ollama("generate", prompt="Hi", context=[1000] * 2**21),
}


@cache
def hostile_request(kind: str) -> tuple[str, bytes]:
    path, body = KINDS[kind]()
    return path, json.dumps(body).encode()
