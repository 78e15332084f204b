"""One turn of a chat: making room for it, and showing its answer."""

from typing import Any

from relume.answers.plain_thoughts import PlainThoughts
from relume.cli.chat.conversation import Conversation, Turn, excerpt
from relume.cli.chat.room import Room
from relume.cli.options import ChatOptions
from relume.cli.terminal import note, show_answer, timings
from relume.runtime.core import Core
from relume.runtime.generate_call import GenerateCall
from relume.types.chat_history import Message
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason, StreamingStatus


class Answerer:
    def __init__(self, core: Core, options: ChatOptions, fields: dict[str, Any], interactive: bool) -> None:
        self._core, self._options, self._fields, self._interactive = core, options, fields, interactive
        self.room = Room(core, options, core.config_for(None, fields).max_new_tokens)

    def answer(self, conversation: Conversation, question: Message) -> Turn:
        # A question that is asked again gets new draws.
        self._fields["rng_seed"] = (self._fields["rng_seed"] + 1) % 2**64
        config, announced = self._core.config_for(None, self._fields), conversation.dropped
        while True:
            dropped = self.room.turns_to_drop(conversation, question)
            if dropped > announced:
                self._announce(conversation, announced, dropped)
                announced = dropped
            history = self._options.history([*conversation.messages(dropped), question])
            call = GenerateCall(self._core, [history], [config], None, streaming=True)
            if (text := self._show(call)) is not None:
                return Turn(question, call.as_message(text), dropped)

    def _announce(self, conversation: Conversation, first: int, end: int) -> None:
        oldest, newest = (excerpt(conversation.turns[index].question) for index in (first, end - 1))
        which = f"turn {end} ({newest})" if end - first == 1 else f"turns {first + 1} ({oldest}) to {end} ({newest})"
        kept = f"{len(conversation.turns) - end} of {conversation.length}"
        if conversation.system:
            kept = f"the system message and {kept}"
        note(
            f"warning: {self.room.name} is nearly full, so the model drops {which}. "
            f"It still sees {kept}; /save keeps them all.",
            dim=False,
        )

    def _show(self, call: GenerateCall) -> str | None:
        """The answer, or None if the KV cache had no room to begin it."""
        thoughts, pieces = PlainThoughts(self._core.answer_format), []

        def show(output: GenerationOutput) -> StreamingStatus:
            if output.text:
                pieces.append(output.text)
                show_answer(thoughts.rewrite(output.text))
            return StreamingStatus.RUNNING

        try:
            call.run(show)
        except KeyboardInterrupt:
            if not (pieces and self._interactive):
                raise
            summary = "stopped"
        else:
            request = call.requests[0]
            tokens = request.stats.prompt_tokens + request.stats.generated_tokens
            if request.outgrew_cache:
                self.room.shrink_below(tokens)
                if not request.stats.generated_tokens:
                    return None
            else:
                call.raise_if_ignored()
            summary = timings(*call.metrics())
            if request.outgrew_cache or request.results()[0].finish_reason == GenerationFinishReason.LENGTH:
                summary += " (cut off at the length limit)"
                if tokens >= self.room.limit:
                    summary += f"; {self.room.name} is full, so the next message drops the oldest turns"
        show_answer(thoughts.rewrite("", final=True) + "\n")
        note(summary)
        return "".join(pieces)
