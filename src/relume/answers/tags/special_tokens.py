"""The tokens that llguidance keeps out of all text, so that a grammar must name them."""

import re
from collections.abc import Sequence
from itertools import groupby

from relume.answers.argument_rules import literal
from relume.answers.tags.lark import Fixed, Rule
from relume.text.tokenizer import Tokenizer


class SpecialTokens:
    """As one grammar uses them. It is also a `Spelling`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in tokenizer.added_token_ids}
        control, unseen = tokenizer.control_token_ids, tokenizer.hidden_token_ids | tokenizer.stop_token_ids
        self._ids = {
            text: token for token, text in added.items() if text and (token in control or text[0] + text[-1] == "<>")
        }
        self._visible = {text: token for text, token in self._ids.items() if token not in unseen}
        self._starts = re.compile("|".join({re.escape(text[0]) for text in self._ids}) or "(?!)")
        self._lengths = sorted(set(map(len, self._ids)), reverse=True)
        self._free: dict[tuple[str, ...], tuple[str, set[int]]] = {}
        self.named: set[int] = set()  # those that fixed texts hold

    def split(self, text: str) -> list[Fixed | Rule]:
        pieces: list[Fixed | Rule] = []
        done = 0
        for at in (match.start() for match in self._starts.finditer(text)):
            candidates = (text[at : at + length] for length in self._lengths)
            if at >= done and (found := next(filter(self._ids.__contains__, candidates), "")):
                pieces += [Fixed(text[done:at])] * (at > done)
                pieces.append(Rule(f"<[{self._ids[found]}]>"))
                self.named.add(self._ids[found])
                done = at + len(found)
        return pieces + [Fixed(text[done:])] * (done < len(text))

    def in_free_text(self, markers: tuple[str, ...]) -> Rule | None:
        """Any one of those that decoded text shows, such as `<think>`, unless a marker has a claim on it."""
        if markers not in self._free:
            claimed = {token for text, token in self._visible.items() if any(text in m or m in text for m in markers)}
            self._free[markers] = (f"free{len(self._free)}", claimed)
        name, claimed = self._free[markers]
        return Rule(name) if len(claimed) < len(self._visible) else None

    def rules(self) -> dict[str, str]:
        """Those that `in_free_text` has named. Of two ranges that hold a token, llguidance follows only one."""
        visible = set(self._visible.values())
        single = visible & self.named.union(*(claimed for _, claimed in self._free.values()))
        others = [f"<[{_ranges(sorted(visible - single))}]>"] if visible - single else []
        return {
            name: " | ".join(options)
            for name, claimed in self._free.values()
            if (options := others + [f"<[{token}]>" for token in sorted(single - claimed)])
        }

    def __call__(self, text: str) -> str:
        pieces = self.split(text)
        return " ".join(literal(each.text) if isinstance(each, Fixed) else each.expression for each in pieces)

    def is_token(self, marker: str) -> bool:
        return any(isinstance(piece, Rule) for piece in self.split(marker))


def _ranges(tokens: Sequence[int]) -> str:
    runs = ([token for _, token in run] for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" for run in runs)
