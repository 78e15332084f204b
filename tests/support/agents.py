"""An agent's ten turns after a long system prompt, through any API, with a count of what the model computes."""

from unittest.mock import patch

from relume.engine.runner import Runner
from relume.loading.options import LoadOptions
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from tests.support.server import hosting
from tests.support.tiny_models import tiny_model

SYSTEM_PROMPT = "".join(f"Rule {number}: the quick dog sleeps in the warm sun.\n" for number in range(432))
ANSWER_TOKENS = 8
_BLOCK_TOKENS = 32  # the cache keeps whole blocks


def check_that_later_turns_compute_only_new_tokens(folder, take_turn):
    """`take_turn(server, question)` adds to its own chat, which begins with SYSTEM_PROMPT, and keeps the answer.

    It asks for at most ANSWER_TOKENS, and returns the API's counts: all tokens of the prompt, and the cached ones.
    """
    model = tiny_model("llama", max_position_embeddings=12_288, num_hidden_layers=1).save(folder / "agent")
    computed, run = [], Runner.run

    def counting(runner, chunks, *rest):
        computed.extend(len(chunk.tokens) for chunk in chunks)
        return run(runner, chunks, *rest)

    with hosting(Core.load(model, Properties(LoadOptions(threads=1)))) as server, patch.object(Runner, "run", counting):
        before, cached = take_turn(server, "Begin.")
        assert cached == 0 and sum(computed) >= before > 10_000
        for turn in range(2, 11):
            computed.clear()
            tokens, cached = take_turn(server, f"This is turn {turn}. What now?")
            assert before - _BLOCK_TOKENS < cached < tokens, turn
            assert tokens - cached <= sum(computed) <= tokens - cached + ANSWER_TOKENS, turn
            before = tokens
