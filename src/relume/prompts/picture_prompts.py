"""From a text or a chat with pictures to token ids, and the tiles that stand among them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from time import perf_counter
from typing import Any

from PIL.Image import Image

from relume.engine.pictures import Pictures, Tile
from relume.models.towers.tower import Tiling, Tower
from relume.prompts.inputs import Illustrated, has_pictures
from relume.prompts.picture import Picture, PictureReader
from relume.prompts.picture_tags import read_parts
from relume.prompts.prompt import Prompt
from relume.prompts.template_probes import shows_pictures
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import Message
from relume.types.errors import ContextLengthError, InputError, ModelError

# For each string that stands for a picture in a text, the pictures that it stands for in turn.
PicturesBySign = dict[str, list[Picture]]
_Encode = Callable[[str, Sequence[int]], tuple[list[int], list[int]]]  # as `Tokenizer.encode_and_locate`

# Marks a picture's place in a text. Digits pass unchanged through a template, and no one can guess these.
_MARK = f"{int.from_bytes(os.urandom(12)):029}"


@dataclass(frozen=True)
class PicturePrompter:
    tokenizer: Tokenizer
    tower: Tower
    most_tokens: int | None  # of one picture
    context_length: int

    def encode_text(self, content: Illustrated) -> Prompt:
        """Without a chat template."""
        started = perf_counter()
        pictures = {_MARK: content.pictures}
        prompt = self._encode(
            self._marked(content), pictures, [], lambda text, _: (self.tokenizer.encode_ids(text), [])
        )
        prompt.tokenization = perf_counter() - started
        return prompt

    def take_pictures(self, messages: Sequence[Message], template: str) -> tuple[list[Message], PicturesBySign]:
        """Decode the pictures, and leave in the messages only what will stand for them in the template's text."""
        taken, reader = list(messages), PictureReader()
        pictures: PicturesBySign = {}
        for index, message in enumerate(messages):
            if not has_pictures(message):
                continue
            content = _illustrated(message["content"], reader)
            # Few templates know pictures in a tool's result, and a repair may move a system message's anywhere.
            role = message.get("role")
            shown = role in ("user", "tool") and shows_pictures(template, self.tower.tag, role)
            if shown and not content.tagged:  # the template writes the model's own tag for each
                taken[index] = message | {"content": [_as_part(part) for part in content.parts]}
                pictures.setdefault(self.tower.tag, []).extend(content.pictures)
            else:
                taken[index] = message | {"content": self._marked(content)}
                pictures.setdefault(_MARK, []).extend(content.pictures)
        return taken, pictures

    def encode_rendered(self, text: str, pictures: PicturesBySign, offsets: Sequence[int]) -> Prompt:
        """`offsets` are places in the text, and become the prompt's boundaries."""
        return self._encode(text, pictures, offsets, self.tokenizer.encode_and_locate)

    def _marked(self, content: Illustrated) -> str:
        mark = _MARK if content.tagged else _MARK + self.tower.after_tag
        return "".join(part if isinstance(part, str) else mark for part in content.parts)

    def _encode(self, text: str, pictures: PicturesBySign, offsets: Sequence[int], encode: _Encode) -> Prompt:
        """Each sign is spelt out with one placeholder token a tile, which is then repeated to the tile's size."""
        signs, in_order = _find_signs(text, pictures)
        tilings = self._tilings(in_order)
        without_tiles, _ = _replace(text, signs, ["".join(tiling.texts) for tiling in tilings], [])
        placeholder, spelling = self._placeholder(without_tiles)
        text, offsets = _replace(text, signs, [spelling.join(tiling.texts) for tiling in tilings], offsets)
        self.tokenizer.refuse_overflow(text, self.context_length)
        tokens, positions = encode(text, offsets)
        tiles = [tile for pair in zip(in_order, tilings, strict=True) for tile in self._tiles(*pair)]
        tokens, positions = _make_room(tiles, tokens, placeholder, positions)
        placed = Pictures(tiles, self.tower.mutual, self.tower.grid_positions) if tiles else None
        return Prompt(tokens, positions, placed, [tiling.tiles for tiling in tilings])

    def _tilings(self, pictures: Sequence[Picture]) -> list[Tiling]:
        tilings = [self.tower.tiling(picture.image.size, self.most_tokens) for picture in pictures]
        if sum(tiling.tiles * tiling.grid[0] * tiling.grid[1] for tiling in tilings) > self.context_length:
            could_fit = len(pictures) * self.tower.fewest_tokens < self.context_length
            raise ContextLengthError(
                f"the pictures take more than the context's {self.context_length} tokens; send fewer"
                + ", or lower max_image_tokens (--max-image-tokens)" * could_fit
            )
        return tilings

    def _tiles(self, picture: Picture, tiling: Tiling) -> list[Tile]:
        """The picture is scaled and cut only if one of them is in no cache."""
        cut = cache(partial(self.tower.cut, self.tower.config, picture.image, tiling))

        def pixels(index: int) -> Image:
            return cut()[index]

        def key(index: int) -> int:
            return ~int.from_bytes(sha256(picture.digest + repr((tiling.scalings, index)).encode()).digest())

        return [Tile(0, tiling.grid, key(index), partial(pixels, index)) for index in range(tiling.tiles)]

    def _placeholder(self, text: str) -> tuple[int, str]:
        """The model's own. Some GGUFs lack it; its embedding is never used, so any control token not in use will do."""
        tokenizer = self.tokenizer
        usable = tokenizer.control_token_ids - {tokenizer.get_bos_token_id(), tokenizer.get_eos_token_id()}
        own = [token for token in tokenizer.encode_ids(self.tower.placeholder, False) if token in usable]
        for token in [*own, *sorted(usable)]:
            if (spelling := tokenizer.token_bytes(token).decode()) not in text:
                return token, spelling
        raise ModelError(f"the tokenizer has no {self.tower.placeholder} token for pictures; use the model's own")


def _illustrated(content: Any, reader: PictureReader) -> Illustrated:
    if isinstance(content, Illustrated):
        return content
    parts = read_parts(content, reader)
    if None in parts:
        raise InputError("an image part has no picture; put it in the part, as {'type': 'image', 'image': picture}")
    return Illustrated([part for part in parts if part is not None])


def _as_part(part: str | Picture) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _find_signs(text: str, pictures: PicturesBySign) -> tuple[list[re.Match[str]], list[Picture]]:
    """The signs in the text, and the picture of each."""
    signs = list(re.finditer("|".join(map(re.escape, pictures)), text))
    if any(sum(found[0] == sign for found in signs) != len(listed) for sign, listed in pictures.items()):
        raise InputError(
            "the chat template drops or repeats a picture; put each in a user's message or a tool's result"
        )
    left = {sign: iter(listed) for sign, listed in pictures.items()}
    return signs, [next(left[found[0]]) for found in signs]


def _replace(
    text: str, signs: Sequence[re.Match[str]], replacements: Sequence[str], offsets: Sequence[int]
) -> tuple[str, list[int]]:
    """The new text, and the offsets in it. One inside a sign moves to its start."""
    moved = list(offsets)
    for sign, replacement in reversed(list(zip(signs, replacements, strict=True))):
        text = text[: sign.start()] + replacement + text[sign.end() :]
        growth = len(replacement) - len(sign[0])
        moved = [offset + growth if offset >= sign.end() else min(offset, sign.start()) for offset in moved]
    return text, moved


def _make_room(
    tiles: Sequence[Tile], tokens: list[int], placeholder: int, positions: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Repeat each placeholder to the size of its tile, which is told its start. Positions move with their tokens."""
    widened: list[int] = []
    unplaced, starts = iter(tiles), []
    for token in tokens:
        starts.append(len(widened))
        if token == placeholder:
            tile = next(unplaced)
            tile.start = len(widened)
            widened += [token] * (tile.end - tile.start)
        else:
            widened.append(token)
    starts.append(len(widened))
    return widened, [starts[position] for position in positions]
