"""gpt-oss: a thought is a message on the channel `analysis`, and a call is one to `functions.NAME`, in JSON.

`ChannelReader` parts the messages. `<|call|>` ends a call and with it the answer, so there is never a second.
"""

import re

from relume.answers.formats.base import Schemas, Spelling, ThoughtFormat, ToolFormat, known_name
from relume.answers.formats.json_calls import call_with, close_fence, open_fence
from relume.answers.json_rule import json_rule
from relume.answers.literals import read_value
from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import ToolCall, ToolUse
from relume.text import markers

RECIPIENT = re.compile(r"(?<![\w.])to=([^\s<]*)")

HARMONY = ThoughtFormat(
    signature=r"<\|channel\|>analysis",
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    markers=markers.HARMONY,
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
)


class _HarmonyFormat(ToolFormat):
    def parse(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        """One whole message, with its header."""
        recipient = RECIPIENT.search((yield from scanner.until("<|message|>")))
        name = known_name(recipient and recipient[1], tools)
        yield from scanner.take("<|message|>")
        yield from open_fence(scanner)
        empty = (yield from scanner.has_stopped()) or (yield from scanner.peek(self.closer))
        call = call_with(name, {} if empty else (yield from read_value(scanner, self.closer)))
        yield from close_fence(scanner)
        yield from scanner.blanks()
        yield from scanner.take(self.closer)
        if not (yield from scanner.at_end()):
            raise NoCallError
        return [call]

    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        """The template names the recipient before the channel, and the model mostly after it."""
        channel = spell("<|channel|>commentary")
        rules = {}
        for index, tool in enumerate(use.tools):
            recipient = spell(f" to=functions.{tool.name}")
            arguments = json_rule(tool.arguments_schema, tool.strict)
            rules[f"call{index}"] = f"({recipient} {channel} | {channel} {recipient}) header_end {arguments}"
        kind = f'" "? {spell("<|constrain|>json")} | " json"'
        preamble = f"{channel} {spell('<|message|>')} TEXT {spell(HARMONY.closer + HARMONY.next_message)}"
        may_announce = spell.is_token(HARMONY.closer) and not use.required  # else that text might never end
        calls = f"({preamble})? " * may_announce + f"({' | '.join(rules)})"
        return rules | {"header_end": f"({kind})? {spell('<|message|>')}", "calls": calls}


HARMONY_CALLS = _HarmonyFormat(signature=r"to=functions\.probe[ <]", markers=(), opener="", closer="<|call|>")
