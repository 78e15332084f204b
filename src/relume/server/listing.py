"""From what the operator names to the models that the server lists."""

from dataclasses import replace

from relume.runtime.core import Core
from relume.runtime.properties import Model, Properties
from relume.server.cards import read_card
from relume.server.catalog import Listed
from relume.sources.resolve import resolve


def lone_model(core: Core, model: Model, properties: Properties) -> Listed:
    """One that is loaded already, and answers to any name."""
    card = read_card(resolve(model, download=False), properties, core.tokenizer.chat_template)
    return Listed(replace(card, name=core.name), lambda: core, is_default=True)
