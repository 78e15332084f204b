"""/api/generate's `context`: the tokens of earlier turns, which a client sends back to go on with them."""

from dataclasses import replace
from itertools import takewhile

from relume.server import limits
from relume.server.chat import ChatTask, PreparedChat, encode_chat, prepare_chat
from relume.server.preparation import Preparation
from relume.server.served import ServedModel


def prepare_after(context: list[int], model: ServedModel, task: ChatTask, preparation: Preparation) -> PreparedChat:
    """Templated alone, the new turn would bring a second BOS token and system prompt, and a model would start afresh.

    So it is templated after two stand-in answers. What both prompts end with is all that follows an answer.
    """
    core = model.core
    limits.check_prompt(context, core.context_length, core.tokenizer.vocab_size, "context")
    *system, question = task.chat.get_messages()
    if system and system[0]["content"].strip() in core.tokenizer.decode_ids(context):
        system = []  # clients send it again with each turn
    one, other = (
        task.chat.with_messages(
            [{"role": "user", "content": "Go."}, {"role": "assistant", "content": answer}, *system, question]
        )
        for answer in ("one", "other")
    )
    prepared = prepare_chat(model, replace(task, chat=one), preparation)
    pairs = zip(reversed(prepared.prompt.tokens), reversed(encode_chat(model, other, preparation).tokens), strict=False)
    ending = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
    # The template closes the last answer in its own way, also one that was cut short.
    tokens = (context[:-1] if context[-1] in prepared.config.stop_token_ids else context) + ending
    limits.check_prompt(tokens, core.context_length, core.tokenizer.vocab_size, "context")
    return replace(prepared, prompt=replace(prepared.prompt, tokens=tokens, boundaries=()))
