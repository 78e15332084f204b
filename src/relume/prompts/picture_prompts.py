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
from relume.prompts.inputs import Illustrated, Prompt, has_pictures, in_template_form
from relume.prompts.picture import Picture, PictureReader
from relume.prompts.picture_tags import read_parts
from relume.text.chat_template import shows_pictures
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError, ModelError

Pieces = Sequence[str | Picture]

# Marks a picture's place in a text. Digits pass unchanged through a template, and no one can guess these.
_MARK = f"{int.from_bytes(os.urandom(12)):029}"


@dataclass(frozen=True)
class PicturePrompter:
    tokenizer: Tokenizer
    tower: Tower
    most_tokens: int | None  # of one picture
    context_length: int

    def encode_text(self, content: Illustrated) -> Prompt:
        return self._encode(self._spaced(content), self.tokenizer.encode_ids)

    def encode_chat(self, chat: ChatHistory, allow_control_tokens: bool) -> Prompt:
        messages, reader = chat.get_messages(), PictureReader()
        contents = {
            index: _illustrated(each["content"], reader) for index, each in enumerate(messages) if has_pictures(each)
        }
        started = perf_counter()
        shown = shows_pictures(self.tokenizer.chat_template, self.tower.tag)
        by_template: list[Picture] = []  # the template writes the model's own tag for each of these
        by_mark: list[Picture] = []
        for index, content in contents.items():
            pictures = [part for part in content.parts if isinstance(part, Picture)]
            if shown and not content.tagged:
                by_template += pictures
                messages[index]["content"] = [_as_part(part) for part in content.parts]
            else:
                by_mark += pictures
                messages[index]["content"] = "".join(p if isinstance(p, str) else _MARK for p in self._spaced(content))
        chat = in_template_form(self.tokenizer, chat.with_messages(messages))
        text = self.tokenizer.render_for_encoding(chat, allow_control_tokens=allow_control_tokens)
        pieces = _with_pictures(text, {_MARK: by_mark} | ({self.tower.tag: by_template} if by_template else {}))
        templating = perf_counter() - started
        prompt = self._encode(pieces, self.tokenizer.encode_rendered)
        prompt.templating = templating
        return prompt

    def _spaced(self, content: Illustrated) -> Pieces:
        gap = "" if content.tagged else self.tower.after_tag
        pieces: list[str | Picture] = []
        for part in content.parts:
            pieces += [part] if isinstance(part, str) else [part, gap]
        return pieces

    def _encode(self, pieces: Pieces, encode_ids: Callable[[str], list[int]]) -> Prompt:
        started, tower = perf_counter(), self.tower
        texts, tiles, tile_counts, size = [""], [], [], 0  # a tile lies between each two texts
        for piece in pieces:
            if isinstance(piece, str):
                texts[-1] += piece
                continue
            tiling = tower.tiling(piece.image.size, self.most_tokens)
            if (size := size + tiling.tiles * tiling.grid[0] * tiling.grid[1]) > self.context_length:
                raise InputError(
                    f"the pictures take more than the context's {self.context_length} tokens; "
                    "send fewer, or lower max_image_tokens (--max-image-tokens)"
                )
            texts[-1:] = [texts[-1] + tiling.texts[0], *tiling.texts[1:]]
            tiles += self._tiles(piece, tiling)
            tile_counts.append(tiling.tiles)
        placeholder, spelling = self._placeholder("".join(texts))
        tokens: list[int] = []
        unplaced = iter(tiles)
        for token in encode_ids(spelling.join(texts)):
            if token == placeholder:
                tile = next(unplaced)
                tile.start = len(tokens)
                tokens += [token] * (tile.end - tile.start)
            else:
                tokens.append(token)
        pictures = Pictures(tiles, tower.mutual, tower.grid_positions) if tiles else None
        return Prompt(tokens, tokenization=perf_counter() - started, pictures=pictures, tile_counts=tile_counts)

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


def _with_pictures(text: str, pictures: dict[str, list[Picture]]) -> Pieces:
    """`pictures` lists, for each string that stands for one, those that it stands for in turn."""
    pieces = re.split(f"({'|'.join(map(re.escape, pictures))})", text)
    if any(pieces[1::2].count(sign) != len(listed) for sign, listed in pictures.items()):
        raise InputError("the chat template drops or repeats a picture; put pictures in user messages only")
    left = {sign: iter(listed) for sign, listed in pictures.items()}
    return [next(left[piece]) if index % 2 else piece for index, piece in enumerate(pieces)]
