"""What /api/chat and /api/generate do first: get the model, and read the options."""

from time import perf_counter
from typing import NamedTuple

from relume.answers.tools import Schema
from relume.server.apis.ollama.models import untagged
from relume.server.apis.ollama.options import answer_schema, check_thinking, read_sampling
from relume.server.apis.ollama.schemas import AnswerRequest
from relume.server.cards import ModelCard, Task
from relume.server.catalog import Catalog
from relume.server.preparation import Preparation
from relume.server.sampling import Sampling
from relume.server.served import ServedModel


class Start(NamedTuple):
    model: ServedModel
    sampling: Sampling
    schema: Schema | None
    arrived: float  # as `perf_counter`
    load_seconds: float


def start_answer(catalog: Catalog, body: AnswerRequest, preparation: Preparation) -> Start:
    exchange, name, schema = preparation.exchange, untagged(body.model), answer_schema(body)
    check_thinking(body, catalog.card(name, Task.GENERATE))  # before a slow load begins the stream, which has no status
    unheeded = {"keep_alive": body.keep_alive is not None, "truncate": body.truncate, "shift": body.shift}
    exchange.ignored += [field for field in unheeded if unheeded[field]]
    exchange.streaming, asked = body.stream, perf_counter()
    model = preparation.model(name)
    return Start(model, read_sampling(body, model, exchange.ignored), schema, exchange.arrived, perf_counter() - asked)


def load_or_unload(catalog: Catalog, card: ModelCard, keep_alive: bool | None, preparation: Preparation) -> str:
    """What a request without a prompt asks for. Returns its `done_reason`."""
    if keep_alive is False:
        catalog.dismiss(card.name)
        return "unload"
    preparation.exchange.ignored += ["keep_alive"] * (keep_alive is not None)
    preparation.lease(card.name)
    return "load"
