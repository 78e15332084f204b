"""What the prompt explains where the template knows no tools: a list of calls in Hermes's tags, as SmolLM2 learnt."""

from relume.answers.formats.base import Spelling
from relume.answers.formats.hermes import HERMES
from relume.answers.formats.json_calls import JsonToolFormat
from relume.answers.tools import ToolUse


class _ExplainedFormat(JsonToolFormat):
    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        """Hermes's own form passes too, since many models know it whatever their template says."""
        opener, closer = spell(self.opener), spell(self.closer)
        items = 'call ("," (" " | LINE) call)*' if use.parallel else "call"
        row = f"lone (LINE {opener} lone)*" if use.parallel else "lone"
        return super().rules(use, spell) | {
            "LINE": r'"\n"',
            "lone": f"LINE call LINE {closer}",
            "calls": f'"[" LINE? {items} LINE? "]" {closer} | {row}',
        }


EXPLAINED = _ExplainedFormat(signature="", markers=HERMES.markers, opener=HERMES.opener, closer=HERMES.closer)
