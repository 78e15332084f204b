"""How much of a chat fits in the context and the KV cache."""

import math
from bisect import bisect_left
from functools import cache

from relume.cli.chat.conversation import Conversation
from relume.cli.options import ChatOptions
from relume.runtime.core import Core
from relume.types.chat_history import Message
from relume.types.errors import ContextLengthError, InputError

_MOST_FOR_AN_ANSWER = 4096  # tokens that are kept free
_ANY_QUESTION = {"role": "user", "content": "?"}


class Room:
    def __init__(self, core: Core, options: ChatOptions, max_new_tokens: int) -> None:
        self._core, self._options, self._max_new_tokens = core, options, max_new_tokens
        self.reset()

    def reset(self) -> None:
        """Sets `limit` to the most tokens that both the context and the KV cache hold."""
        lengths = range(1, self._core.context_length + 1)
        self.limit = bisect_left(lengths, True, key=lambda tokens: not self._core.engine.could_hold(tokens))

    def shrink_below(self, tokens: int) -> None:
        """The KV cache held fewer than its size promised, as when other programs have taken the memory."""
        self.limit = min(self.limit, tokens - 1)

    @property
    def name(self) -> str:
        return f"the {'context' if self.limit == self._core.context_length else 'KV cache'} of {self.limit:,} tokens"

    def check(self, conversation: Conversation) -> None:
        """Raises if this model could not go on with it, whatever is asked."""
        self._tokens([*conversation.messages(), _ANY_QUESTION])
        if self._tokens([*conversation.messages(len(conversation.turns)), _ANY_QUESTION]) >= self.limit:
            raise InputError(f"the system message alone fills {self.name}; shorten it")

    def turns_to_drop(self, conversation: Conversation, question: Message) -> int:
        """How many of the oldest must go, with those that have gone, to leave room for an answer."""
        first, every = conversation.dropped, len(conversation.turns)

        @cache
        def tokens(dropped: int) -> float:
            return self._tokens([*conversation.messages(dropped), question])

        def fewest(most_tokens: int) -> int:
            """The turns to drop for a prompt of this length."""
            return bisect_left(range(every), True, lo=first, key=lambda dropped: tokens(dropped) <= most_tokens)

        for_the_answer = max(1, min(self._max_new_tokens, self.limit // 4, _MOST_FOR_AN_ANSWER))
        most = self.limit - for_the_answer
        if tokens(first) <= most:
            return first
        if tokens(every) >= self.limit:
            error = self._too_long(tokens(every), conversation, question)
            self.reset()  # the memory that was short may be free by the next try
            raise error
        # After a drop, all that remains is computed again. So more go than must, unless that would leave none.
        generous = fewest(most - self.limit // 4)
        return generous if generous < every else fewest(most)

    def _tokens(self, messages: list[Message]) -> float:
        try:
            return len(self._core.encode(self._options.history(messages), templated=True).tokens)
        except ContextLengthError:
            return math.inf

    def _too_long(self, tokens: float, conversation: Conversation, question: Message) -> InputError:
        what = "this message with the system message" if conversation.system else "this message"
        count = f" ({tokens:,} tokens)" if math.isfinite(tokens) else ""
        advice = "shorten it" if isinstance(question["content"], str) else "shorten it, or send fewer pictures"
        return InputError(f"{what}{count} is too long for {self.name}, even alone; {advice}")
