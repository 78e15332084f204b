"""From OpenAI's messages to a chat."""

import json

from relume.server.apis.openai.messages import read_chat
from relume.server.apis.openai.schemas import ChatRequest


def test_only_a_message_with_calls_is_left_without_content():
    """DeepSeek's templates take a turn without content for a call, and drop it if it has none."""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    silent = {"role": "assistant", "content": None}
    body = ChatRequest.read(json.dumps({"model": "m", "messages": [silent, silent | {"tool_calls": [call]}]}).encode())
    assert [message["content"] for message in read_chat(body.messages, [], {})] == ["", None]
