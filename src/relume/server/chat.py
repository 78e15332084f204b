"""A chat in any API: from its messages, tools and options to a prompt, a config and readers for its answers."""

import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relume.answers.answer_format import AnswerFormat
from relume.answers.formats import thought_format_of
from relume.answers.formats.harmony import HARMONY
from relume.answers.grammars import chat_grammar
from relume.answers.reader import Parts, Reader
from relume.answers.tools import Schema, Tool, ToolUse
from relume.prompts.prompt import Prompt
from relume.prompts.template_probes import thinks_only_if_asked
from relume.server import limits
from relume.server.errors import ApiError
from relume.server.generation import Generation, ResponseWriter
from relume.server.pictures import expect_pictures, keep_small
from relume.server.preparation import Preparation
from relume.server.sampling import Sampling, control_tokens_among
from relume.server.served import ServedModel
from relume.server.unknown_fields import NAME_CHARACTERS
from relume.text.incremental import IncrementalDecoder
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError
from relume.types.generation_config import GenerationConfig
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason

_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class ChatTask:
    """What an API makes of a body. Messages and tools have the library's shapes, and a picture is bytes."""

    chat: ChatHistory  # with the tools that the model is shown, and the template's variables
    sampling: Sampling
    use: ToolUse = field(default_factory=ToolUse)
    schema: Schema | None = None  # of the answer
    grammar: str = ""  # the client's own, which holds from the first token
    continue_final_message: bool = False  # the last message is the answer's beginning, and only the rest is sent
    add_generation_prompt: bool = True  # whether a finished chat is followed by the opening of an answer


@dataclass(frozen=True)
class PreparedChat:
    model: ServedModel
    task: ChatTask
    prompt: Prompt
    config: GenerationConfig

    def reader(self) -> Reader:
        """For one answer."""
        enforced = self.task.use.needs_grammar or self.task.schema is not None
        form, tools = self.model.form, self.task.use.tools
        if not (part := self.prompt.continues):
            return form.reader(self.prompt.tokens, tools, enforced)
        # A stand-in for what the client has already, of which the reader must hold nothing back.
        reader = form.reader([], tools, enforced)
        reader.read(form.thought_format.opener + "." if part == "thought" else ".", final=False)
        return reader

    def generation(self, writer: ResponseWriter) -> Generation:
        tokenizer = self.model.core.tokenizer
        markers = self.model.form.marker_tokens(with_tools=bool(self.task.use.tools))
        shown = markers + control_tokens_among(self.config.stop_strings, tokenizer)
        decoder = IncrementalDecoder(tokenizer, shown=shown, mid_text=bool(self.prompt.continues))
        return Generation(self.model, [self.prompt], self.config, self.task.sampling, decoder, writer)


def prepare_chat(model: ServedModel, task: ChatTask, preparation: Preparation) -> PreparedChat:
    core = model.core
    prompt = encode_chat(
        model,
        task.chat,
        preparation,
        add_generation_prompt=task.add_generation_prompt,
        continue_final_message=task.continue_final_message,
    )
    limits.check_prompt(prompt.tokens, core.context_length, core.tokenizer.vocab_size, "messages")
    grammar = _own_grammar(model.form, task, prompt) if task.grammar else _grammar(model, task, prompt)
    return PreparedChat(model, task, prompt, task.sampling.config(core, grammar))


def choose_tools(tools: Sequence[Tool], mode: str, named: str | None = None, parallel: bool = True) -> ToolUse:
    """`mode` is "none", "auto" or "required". A `named` tool is required, once."""
    if len({tool.name for tool in tools}) < len(tools):
        raise ApiError("two tools have the same name; rename one", param="tools")
    if named is not None:
        if not (chosen := [tool for tool in tools if tool.name == named]):
            raise ApiError("tool_choice names a function that is not in tools", param="tool_choice")
        return ToolUse(chosen, required=True, parallel=False)
    if mode == "required" and not tools:
        raise ApiError("a tool_choice that requires a call needs tools", param="tool_choice")
    return ToolUse([] if mode == "none" else tools, mode == "required", parallel)


def read_output(reader: Reader, output: GenerationOutput) -> Parts:
    return reader.read(output.text, bool(output.finish_reason), output.finish_reason == GenerationFinishReason.STOP)


def new_call_id() -> str:
    """Mistral's templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def encode_chat(
    model: ServedModel,
    chat: ChatHistory,
    preparation: Preparation,
    must_fit: bool = True,
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> Prompt:
    """A picture in `chat` must be bytes: a string would be opened as a path."""
    core, form = model.core, model.form
    if not core.tokenizer.chat_template:
        raise ApiError(
            "this model has no chat template; use /v1/completions, or serve it with --chat-template FILE",
            param="messages",
        )
    messages = chat.get_messages()
    tools = limits.check_schema_size(chat.get_tools(), "tools")
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if len(pictures := [part for part in parts if part["type"] == "image"]) > limits.PICTURES:
        raise ApiError(f"the chat has {len(pictures)} pictures, but the limit is {limits.PICTURES}", param="messages")
    characters = limits.json_length([messages, chat.get_extra_context()], limits.TEXT_CHARACTERS)
    limits.check_text_length(characters, core.context_length, "messages")
    preparation.expect_text(characters + tools, core.context_length if must_fit and not pictures else None)
    pixels = expect_pictures(pictures, preparation) if pictures else 0
    prompter = core.prompter if must_fit else replace(core.prompter, context_length=None)
    with limits.reporting_overflow("messages"):
        prompt = prompter.encode_chat(
            chat.with_messages(messages) if pictures else chat,
            tools_as_text=form.own_tool_format is None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
    if prompt.pictures:
        keep_small(prompt.pictures, pixels, preparation)
    return prompt


def reasoning_variables(template: str, effort: str | None) -> dict[str, Any]:
    """The template's variables that ask for this effort: none if it has no way to. "none" turns thinking off."""
    if effort is None:
        return {}
    if thought_format_of(template) is HARMONY:  # gpt-oss always thinks, and was trained on three levels
        return {"reasoning_effort": _HARMONY_EFFORTS.get(effort, effort)}
    if "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    if effort == "none" and ("enable_thinking" in template or not thought_format_of(template)):
        return {"enable_thinking": False}
    if "enable_thinking" in template and thinks_only_if_asked(template):
        return {"enable_thinking": True}
    return {}


def template_of(model: ServedModel, has_tools: bool) -> str:
    """The one that will render the chat, as some models have another for tools. Empty if the model has none."""
    tokenizer = model.core.tokenizer
    return tokenizer.chat_template and tokenizer.choose_template(has_tools)


def template_variables(
    template: str, given: dict[str, Any], effort: str | None, effort_field: str, ignored: list[str]
) -> dict[str, Any]:
    """From a client's `chat_template_kwargs` and its effort. `ignored` is given what has no effect."""
    of_effort = reasoning_variables(template, effort)
    if of_effort.get("enable_thinking") and "enable_thinking" in given:
        of_effort = {}  # some clients send an effort whatever their user has set
    ignored += [effort_field] * bool(effort and not of_effort)
    overruled = [name for name, value in of_effort.items() if given.get(name, value) != value]
    ignored += unread_variables(template, given, overruled)
    return given | of_effort


def unread_variables(template: str, given: dict[str, Any], overruled: Sequence[str] = ()) -> list[str]:
    """The paths of those `chat_template_kwargs` that the template never names, or that are `overruled`."""
    words = set(re.findall(r"\w+", template)) if given else set()
    unread = (name for name in given if name not in words or name in overruled)
    return [f"chat_template_kwargs.{name[:NAME_CHARACTERS]}" for name in unread]


def _grammar(model: ServedModel, task: ChatTask, prompt: Prompt) -> str | None:
    form, ending = model.form, prompt.tokens
    if prompt.continues == "thought":  # the rest is as after a prompt that has just opened one
        ending = model.core.tokenizer.encode_ids(form.thought_format.opener, add_special_tokens=False)
    elif prompt.continues:
        if task.schema is None and not task.use.needs_grammar:
            return None
        raise ApiError(
            "a schema, or a rule for tool calls (required, strict, or one at a time), holds from an answer's "
            "beginning, so that answer cannot be continued; leave out the rule or the last message",
            param="messages",
        )
    try:
        return chat_grammar(form, ending, task.schema, task.use)
    except InputError as error:
        raise ApiError(str(error), param="tools") from None


def _own_grammar(form: AnswerFormat, task: ChatTask, prompt: Prompt) -> str:
    if task.use.tools:
        raise ApiError("a grammar leaves no way to call tools; give one or the other", param="grammar")
    if prompt.continues == "thought" or form.opens_thought(prompt.tokens):
        message = 'a grammar would hold for the thought that this model begins with; set reasoning_effort to "none"'
        raise ApiError(message, param="grammar")
    return task.grammar
