"""A picture stands where its message has it, also in a role in which the template knows none."""

import numpy as np
import pytest

from relume.models.towers.tower import Tiling
from relume.prompts.picture_prompts import PicturePrompter
from relume.prompts.prompter import Prompter
from relume.types.chat_history import ChatHistory
from relume.types.errors import ContextLengthError
from tests.prompts.test_histories import TOOLS, round_of_calls
from tests.support.server import make_tokenizer
from tests.support.strict_templates import STRICT_TEMPLATES
from tests.support.templates import PUBLISHED, template

TAGS = {"Qwen3.5-4B": "<|vision_start|><|image_pad|><|vision_end|>", "google-gemma-4-31B-it": "<|image|>"}


class OneTokenTower:
    placeholder, after_tag, mutual, grid_positions, config, cut = "<picture>", "", False, False, None, print
    fewest_tokens = 1

    def __init__(self, tag):
        self.tag = tag

    def tiling(self, size, most_tokens):
        return Tiling((1, 1), [f"(width {size[0]})", ""], [size])


def illustrated(width):
    picture = {"type": "image", "image": np.zeros((1, width, 3), np.uint8)}
    return {"content": [{"type": "text", "text": f"Before {width}"}, picture]}


@pytest.mark.parametrize("name", [*STRICT_TEMPLATES, *PUBLISHED])
def test_pictures_in_a_question_and_in_results(tmp_path, name):
    tokenizer = make_tokenizer(tmp_path, STRICT_TEMPLATES.get(name) or template(name), control=["<picture>"])
    pictures = PicturePrompter(tokenizer, OneTokenTower(TAGS.get(name, "[IMG]")), None, 10_000)
    calls, *results = round_of_calls(1, 2)
    chat = ChatHistory([{"role": "user"} | illustrated(1), calls, results[0] | illustrated(2)])
    chat.append(results[1] | illustrated(3))
    chat.append({"role": "system", "content": "Go on."})
    chat.set_tools(TOOLS)
    prompt = Prompter(tokenizer, lambda: pictures, find_boundaries=True).encode_chat(chat)
    before = [tokenizer.decode(prompt.tokens[: tile.start]) for tile in prompt.pictures.tiles]
    assert [text[-9:] for text in before] == ["(width 1)", "(width 2)", "(width 3)"]
    assert before[1].endswith("Before 2(width 2)")


def test_pictures_that_cannot_shrink_to_fit_are_not_told_to(tmp_path):
    tokenizer = make_tokenizer(tmp_path, control=["<picture>"])
    pictures = PicturePrompter(tokenizer, OneTokenTower("<picture>"), None, context_length=2)
    with pytest.raises(ContextLengthError, match=r"send fewer$"):
        Prompter(tokenizer, lambda: pictures).encode_chat(ChatHistory([{"role": "user"} | illustrated(1)] * 3))
