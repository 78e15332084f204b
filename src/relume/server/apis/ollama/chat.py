"""/api/chat."""

from relume.answers.reader import Parts
from relume.answers.tools import Tool
from relume.server.apis.ollama.messages import read_messages, read_tool
from relume.server.apis.ollama.models import tagged, untagged
from relume.server.apis.ollama.options import thinking_variables
from relume.server.apis.ollama.replies import Json, ReplyWriter, as_message, reply
from relume.server.apis.ollama.schemas import ChatRequest
from relume.server.apis.ollama.start import load_or_unload, start_answer
from relume.server.catalog import Catalog
from relume.server.chat import ChatTask, choose_tools, prepare_chat
from relume.server.generation import Generation
from relume.server.preparation import Preparation
from relume.types.chat_history import ChatHistory


def chat(catalog: Catalog, body: ChatRequest, preparation: Preparation) -> Generation | Json:
    if not body.messages:
        card = catalog.card(untagged(body.model))
        return reply(tagged(card), as_message(Parts(), 0), load_or_unload(catalog, card, body.keep_alive, preparation))
    messages, tools = list(read_messages(body.messages)), [read_tool(tool) for tool in body.tools]
    use = choose_tools(
        [Tool(each["function"]["name"], each["function"].get("parameters", {})) for each in tools], "auto"
    )
    last = body.messages[-1]
    is_prefill = last.role == "assistant" and not last.tool_calls
    if is_prefill and not (last.content or last.thinking or last.images):  # a front end's place for the answer
        messages, is_prefill = messages[:-1], False

    start = start_answer(catalog, body, preparation)
    history = ChatHistory(messages)
    history.set_tools(tools)
    history.set_extra_context(thinking_variables(body, start.model, preparation.exchange.ignored))
    task = ChatTask(history, start.sampling, use, start.schema, continue_final_message=is_prefill)
    prepared = prepare_chat(start.model, task, preparation)
    return prepared.generation(ReplyWriter(start, as_message, prepared.reader()))
