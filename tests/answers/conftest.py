import json
from functools import cache

import pytest

from relume.answers.answer_format import AnswerFormat
from relume.answers.grammars import chat_grammar
from relume.answers.reader import Parts
from relume.answers.tools import ToolUse
from relume.sampling.grammar import GrammarCompiler
from relume.sampling.structure.source import translate
from tests.support.server import make_tokenizer
from tests.support.templates import template


class Model:
    """All that a model of a family has, but its weights."""

    def __init__(self, tokenizer):
        self.tokenizer, self.form, self._compiler = tokenizer, AnswerFormat(tokenizer), GrammarCompiler(tokenizer)

    def encode(self, text):
        return self.tokenizer.encode_ids(text, add_special_tokens=False)

    def read(self, text, tools, prompt=(), stopped=True, enforced=False):
        """The thought, the content and the calls, which must be the same however the text is cut."""
        views = []
        for size in (len(text) or 1, 1, 7):
            reader, whole = self.form.reader(prompt, tools, enforced), Parts()
            pieces = [reader.read(text[at : at + size], final=False) for at in range(0, len(text), size)]
            for parts in (*pieces, reader.read("", final=True, stopped=stopped)):
                whole.reasoning, whole.content = whole.reasoning + parts.reasoning, whole.content + parts.content
                whole.calls += parts.calls
            views.append(whole)
        assert views[0] == views[1] == views[2]
        return whole.reasoning, whole.content, [(call.name, json.loads(call.arguments)) for call in whole.calls]

    def grammar(self, tools, prompt=(), schema=None, **use):
        text = chat_grammar(self.form, prompt, schema, ToolUse(tools, **use))
        return self._compiler.build(translate("grammar", text))

    def accepts(self, grammar, text):
        matcher = grammar.for_request()._matcher
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @cache
    def make(family, published="", has_tokens=True):
        text = template(published) if published else family.template
        tokens = (family.added, family.control) if has_tokens else ()
        return Model(make_tokenizer(tmp_path_factory.mktemp("family"), text, *tokens))

    return make
