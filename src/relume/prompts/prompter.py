"""The one way from an input to a prompt, for the library, the commands and the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from relume.prompts.boundaries import boundary_offsets
from relume.prompts.inputs import Illustrated, Input, has_pictures
from relume.prompts.past_answers import with_thoughts_apart
from relume.prompts.prompt import Prompt
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import ChatHistory, Message
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.prompts.picture_prompts import PicturePrompter


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    picture_prompter: "Callable[[], PicturePrompter]"  # called only when there is a picture: it loads the tower
    allow_control_tokens: bool = False  # whether the text of a message may spell them
    find_boundaries: bool = False
    context_length: int | None = None  # if given, a text that is far too long is refused before all of it is encoded

    def encode(self, given: Input, templated: bool) -> Prompt:
        """With `templated`, a text becomes a user's message if the model has a chat template."""
        if isinstance(given, list):
            return Prompt(given)
        if isinstance(given, ChatHistory):
            require(templated, "a chat needs its template; leave apply_chat_template on")
            return self.encode_chat(given)
        if templated and self.tokenizer.chat_template:
            return self.encode_chat(ChatHistory([{"role": "user", "content": given}]))
        if isinstance(given, Illustrated):
            return self.picture_prompter().encode_text(given)
        started = perf_counter()
        self.tokenizer.refuse_overflow(given, self.context_length)
        tokens = self.tokenizer.encode_ids(given)
        return Prompt(tokens, tokenization=perf_counter() - started)

    def encode_chat(
        self,
        chat: ChatHistory,
        tools_as_text: bool = False,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Prompt:
        """`tools_as_text` is for a caller that cannot read calls as the template would have the model write them.

        With `continue_final_message`, the prompt stops inside the last message, and has no generation prompt after it.
        """
        from relume.prompts.continuing import render_unfinished  # only a chat pays for importing Jinja
        from relume.prompts.fitting import fit_to_template
        from relume.prompts.unwritten_calls import with_call_tags

        messages, tools, variables = chat.get_messages(), chat.get_tools(), chat.get_extra_context()
        template = self.tokenizer.choose_template(has_tools=bool(tools))
        pictures = None
        if any(map(has_pictures, messages)):
            messages, pictures = self.picture_prompter().take_pictures(messages, template)

        def render(messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
            messages = with_thoughts_apart(messages, self.tokenizer, template)
            fitted, own_tools = fit_to_template(messages, tools, variables, template, tools_as_text)
            text = self.tokenizer.render_for_encoding(
                fitted,
                add_generation_prompt,
                tools=own_tools or None,
                extra_context=variables,
                allow_control_tokens=self.allow_control_tokens,
                context_length=None if pictures else self.context_length,  # with them, this is not yet the prompt
            )
            return with_call_tags(text)

        started = perf_counter()
        if continue_final_message:
            escape = str if self.allow_control_tokens else self.tokenizer.escape_control_tokens
            text, continues = render_unfinished(messages, template, render, escape)
        else:
            text, continues = render(messages, add_generation_prompt), None
        offsets = boundary_offsets(text, messages, render) if self.find_boundaries else []
        rendered = perf_counter()
        if pictures:
            prompt = self.picture_prompter().encode_rendered(text, pictures, offsets)
        else:
            prompt = Prompt(*self.tokenizer.encode_and_locate(text, offsets))
        prompt.boundaries, prompt.continues = sorted(set(prompt.boundaries) - {0}), continues
        prompt.templating, prompt.tokenization = rendered - started, perf_counter() - rendered
        return prompt
