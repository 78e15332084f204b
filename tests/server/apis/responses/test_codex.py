"""Requests as Codex CLI makes them, and its reading of the answers, after the Rust types in openai/codex."""

from contextlib import closing

from tests.support.responses import PATH, call, events_in, prompt_of
from tests.support.server import make_tokenizer, scripted
from tests.support.strict_templates import STRICT_TEMPLATES

PATCH = '*** Begin Patch\n*** Add File: a.py\n+print("hi")\n*** End Patch\n'
# The fields that it keeps of each kind of item, and sends back.
KEPT = {
    "reasoning": ("summary", "content", "encrypted_content"),
    "message": ("role", "content"),
    "function_call": ("name", "namespace", "arguments", "call_id"),
    "custom_tool_call": ("status", "call_id", "name", "input"),
}


def function(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "additionalProperties": False}
    return {"type": "function", "name": name, "description": "", "strict": False, "parameters": parameters}


def message(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


REQUEST = {
    "model": "gpt-5-codex",
    "instructions": "You write code.",
    "tools": [
        function("exec_command", "cmd"),
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"},
        },
        {"type": "namespace", "name": "mcp__docs__", "description": "Manuals.", "tools": [function("find", "words")]},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "019a0000-0000-7000-8000-000000000000",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}


class Codex:
    def __init__(self, server):
        self.server = server
        self.items = [message("developer", "No network.", "Ask first."), message("user", "<cwd>/a</cwd>")]
        self.items.append(message("user", "Greet me."))

    def take_turn(self, line, **fields):
        """Gives the new items."""
        self.server.actor.learn(line)
        with closing(self.server.send(PATH, REQUEST | fields | {"input": self.items})) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            self.ignored, events = set(response.headers["x-relume-ignored"].split(", ")), list(events_in(response))
        assert events[-1]["type"] == "response.completed"
        usage = events[-1]["response"]["usage"]
        assert usage["total_tokens"] == len(self.server.actor.prompt) + usage["output_tokens"]
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        new = [{key: item.get(key) for key in ("type", *KEPT[item["type"]])} for item in done]
        self.items += new
        return new

    def report(self, item, output):
        self.items.append({"type": item["type"] + "_output", "call_id": item["call_id"], "output": output})


def test_a_session(agent):
    codex = Codex(agent)
    said = "<think>Look.</think>One moment." + call("exec_command", cmd="ls") + call("mcp__docs__find", words="print")
    _, _, listing, search = codex.take_turn(said)
    assert (listing["namespace"], listing["name"], listing["arguments"]) == (None, "exec_command", '{"cmd": "ls"}')
    assert (search["namespace"], search["name"]) == ("mcp__docs__", "find")
    assert codex.ignored == {"tools[].web_search", "tools[].format", "include", "reasoning.summary", "text.verbosity"}
    prompt = prompt_of(agent)
    assert all(text in prompt for text in ("Manuals.", "start: hunk+", "You write code.", "No network.\nAsk first."))
    assert "web_search" not in prompt

    def check_growth(*results):
        """The model reads its last answer as it wrote it, so the prefix cache can serve all but the results."""
        shown = "".join(f"<|im_start|>tool\n{result}<|im_end|>\n" for result in results)
        assert prompt_of(agent) == f"{prompt}{said}<|im_end|>\n{shown}<|im_start|>assistant\n"

    codex.report(listing, "README")
    codex.report(search, [{"type": "input_text", "text": "It prints."}])
    [patch] = codex.take_turn(call("apply_patch", input=PATCH))
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    check_growth("README", "It prints.")

    prompt, said = prompt_of(agent), call("apply_patch", input=PATCH)
    codex.report(patch, "Done")
    [answer] = codex.take_turn("It greets you.")
    assert (answer["role"], answer["content"][0]["text"]) == ("assistant", "It greets you.")
    check_growth("Done")


def test_a_custom_tool_gets_its_text_under_another_name_too(agent):
    assert Codex(agent).take_turn(call("apply_patch", patch=PATCH))[0]["input"] == PATCH


def test_arguments_that_hold_no_text_go_to_a_custom_tool_as_they_are(agent):
    assert Codex(agent).take_turn(call("apply_patch", a=1, b=2))[0]["input"] == '{"a": 1, "b": 2}'
    [half] = Codex(agent).take_turn(call("apply_patch", input="\ud83d"), store=True)
    assert half["input"] == "\ufffd"


def test_a_session_under_a_template_without_system_or_tools(tmp_path):
    with scripted(make_tokenizer(tmp_path, STRICT_TEMPLATES["no system, no tools, in turn"])) as server:
        codex = Codex(server)
        [listing] = codex.take_turn(call("exec_command", cmd="ls"), parallel_tool_calls=False)
        codex.report(listing, "README")
        codex.items += [message("developer", "The network is on."), message("user", "Go on.")]
        assert codex.take_turn("Hello.")[0]["content"][0]["text"] == "Hello."
        assert all(text in prompt_of(server) for text in ("Ask first.", "README", "The network is on.", "Go on."))
