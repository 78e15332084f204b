"""/tokenize, /detokenize and /tokenizer_info."""

from typing import Any

from starlette.requests import Request

from relume.server.apis.openai.messages import check_ending, read_chat
from relume.server.apis.openai.schemas import ChatEnding, DetokenizeRequest, TokenizeRequest
from relume.server.catalog import Catalog
from relume.server.chat import encode_chat, template_of, unread_variables
from relume.server.errors import ApiError
from relume.server.limits import check_text_length
from relume.server.preparation import Preparation


def tokenize(body: TokenizeRequest, preparation: Preparation) -> dict[str, Any]:
    given = body.model_fields_set - {"model"}
    if body.prompt is not None and given <= {"prompt", "add_special_tokens"}:
        model = preparation.lease(body.model)
        check_text_length(len(body.prompt), model.card.context_length, "prompt")
        preparation.expect_text(len(body.prompt))
        tokens = model.tokenizer.encode_ids(body.prompt, body.add_special_tokens)
    elif body.messages and given <= {"messages", "tools", "chat_template_kwargs", *ChatEnding.model_fields}:
        check_ending(body)
        chat = read_chat(body.messages, body.tools, body.chat_template_kwargs)
        tokens = encode_chat(
            model := preparation.model(body.model),
            chat,
            preparation,
            must_fit=False,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        ).tokens
        preparation.exchange.ignored += unread_variables(
            template_of(model, bool(body.tools)), body.chat_template_kwargs
        )
    else:
        raise ApiError("give prompt (with add_special_tokens), or messages (with tools and chat_template_kwargs)")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.card.context_length}


def detokenize(body: DetokenizeRequest, preparation: Preparation) -> dict[str, Any]:
    tokenizer = preparation.lease(body.model).tokenizer
    preparation.expect_text(len(body.tokens))
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False) if body.tokens else ""}


def tokenizer_info(catalog: Catalog, request: Request) -> dict[str, Any]:
    """By the names of tokenizer_config.json. What the model lacks is null: lm-eval would encode an empty token."""
    card = catalog.card(request.query_params.get("model", ""))
    return {
        "bos_token": card.bos_token or None,
        "eos_token": card.eos_token or None,
        "pad_token": card.pad_token or None,
        "chat_template": card.chat_template or None,
        "model_max_length": card.context_length,
    }
