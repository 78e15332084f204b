"""/api/generate: one turn of a chat, a text to continue, or a gap to fill."""

from relume.answers.grammars import schema_grammar
from relume.answers.reader import Parts
from relume.server.apis.ollama.context import prepare_after
from relume.server.apis.ollama.messages import read_content
from relume.server.apis.ollama.models import tagged, untagged
from relume.server.apis.ollama.options import thinking_variables
from relume.server.apis.ollama.replies import Json, ReplyWriter, as_response, reply
from relume.server.apis.ollama.schemas import GenerateRequest
from relume.server.apis.ollama.start import Start, load_or_unload, start_answer
from relume.server.cards import Task
from relume.server.catalog import Catalog
from relume.server.chat import ChatTask, prepare_chat
from relume.server.errors import ApiError
from relume.server.generation import Generation
from relume.server.preparation import Preparation
from relume.server.raw_prompts import encode_raw, raw_decoder
from relume.types.chat_history import ChatHistory, Message


def generate(catalog: Catalog, body: GenerateRequest, preparation: Preparation) -> Generation | Json:
    if not (body.prompt or body.suffix or body.images):
        card = catalog.card(untagged(body.model))
        return reply(tagged(card), as_response(Parts(), 0), load_or_unload(catalog, card, body.keep_alive, preparation))
    card = catalog.card(untagged(body.model), Task.GENERATE)
    if body.suffix:
        _refuse(body, "beside suffix", "raw", "system", "images", "context")
    elif body.raw:
        _refuse(body, "beside raw", "system", "images", "context")
    elif not card.chat_template:
        _refuse(body, "with a model that has no chat template", "system", "images", "context")
    else:
        if body.context:
            _refuse(body, "beside context", "images")
        return _turn(body, start_answer(catalog, body, preparation), preparation)
    return _continuation(body, start_answer(catalog, body, preparation), preparation)


def _refuse(body: GenerateRequest, occasion: str, *fields: str) -> None:
    for field in fields:
        if getattr(body, field):
            raise ApiError(f"{field} cannot be used {occasion}; leave it out, or use /api/chat", param=field)


def _turn(body: GenerateRequest, start: Start, preparation: Preparation) -> Generation:
    question: Message = {"role": "user", "content": read_content(body.prompt, body.images)}
    history = ChatHistory([{"role": "system", "content": body.system}, question] if body.system else [question])
    history.set_extra_context(thinking_variables(body, start.model, preparation.exchange.ignored))
    task = ChatTask(history, start.sampling, schema=start.schema)
    if body.context:
        prepared = prepare_after(body.context, start.model, task, preparation)
    else:
        prepared = prepare_chat(start.model, task, preparation)
    context = () if body.images else prepared.prompt.tokens  # tokens alone would not bring a picture back
    return prepared.generation(ReplyWriter(start, as_response, prepared.reader(), context))


def _continuation(body: GenerateRequest, start: Start, preparation: Preparation) -> Generation:
    core = start.model.core
    preparation.exchange.ignored += ["think"] * (body.think is not None)
    [prompt] = encode_raw(core, [body.prompt], preparation, body.suffix or None)
    config = start.sampling.config(core, None if start.schema is None else schema_grammar(start.schema))
    decoder = raw_decoder(core.tokenizer, config)
    return Generation(start.model, [prompt], config, start.sampling, decoder, ReplyWriter(start, as_response, None))
