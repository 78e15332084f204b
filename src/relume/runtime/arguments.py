"""The call forms in which openvino_genai takes pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

from relume.types.errors import InputError
from relume.types.generation_config import GenerationConfig
from relume.types.settings import unsupported


def name_arguments(arguments: Sequence[Any], keywords: dict[str, Any], *last: str) -> None:
    """Add `[images, [videos,]] generation_config, *last` to `keywords`, where `image` becomes `images`."""
    media = ("images", "videos")[: _config_position(arguments)]
    names = [*media, "generation_config", *last]
    if len(arguments) > len(names):
        raise TypeError(f"expected at most these arguments after the prompt: {', '.join(names)}")
    for name, value in zip(names, arguments, strict=False):
        if name in keywords:
            raise TypeError(f"{name} is given twice")
        keywords[name] = value
    if (image := keywords.pop("image", None)) is not None:
        if keywords.get("images") is not None:
            raise InputError("both image and images are given; put all pictures in images")
        keywords["images"] = [image]
    for name in ("videos", "videos_metadata"):
        if any(as_list(videos) for videos in as_list(keywords.pop(name, None))):
            raise unsupported(name, "video")


def as_list(pictures: Any) -> list[Any]:
    return [] if pictures is None else list(pictures) if isinstance(pictures, list | tuple) else [pictures]


def _config_position(arguments: Sequence[Any]) -> int:
    """Where the config stands: pictures and videos come before it. Without one, the first None holds its place."""
    for position, argument in enumerate(arguments):
        if _is_config(argument):
            return position
    for position, argument in enumerate(arguments):
        if argument is None:
            return position
    return len(arguments)


def _is_config(value: Any) -> bool:
    """Or a list of configs. A dict is no config, but was meant as one."""
    items = as_list(value)
    return bool(items) and isinstance(items[0], GenerationConfig | Mapping)
