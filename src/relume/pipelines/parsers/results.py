"""Fills `DecodedResults.parsed`."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

from relume.pipelines.streamers import AsyncStreamer, ParsingStreamer
from relume.types.generation_config import GenerationConfig
from relume.types.results import DecodedResults

logger = logging.getLogger("relume")


def add_parsed(results: DecodedResults, config: GenerationConfig, streamer: AsyncStreamer | None) -> None:
    """The config's parsers go on from what a streamer's have made."""
    messages: list[dict[str, Any]] = []
    if isinstance(streamer, ParsingStreamer):
        messages = [streamer.get_parsed_message()]
    elif config.parsers:
        messages = [{"content": text} for text in results.texts]
    for message in messages:
        for parser in config.parsers:
            parser.parse(message)
    results.parsed = messages


def warn_of_unused_parsers(configs: Iterable[GenerationConfig], result: str) -> None:
    """No error, since programs use one config for all their calls."""
    if any(config.parsers for config in configs):
        _warn_once(result)


@cache
def _warn_once(result: str) -> None:
    logger.warning(
        "%s has no `parsed` for what the parsers find; give LLMPipeline.generate a ChatHistory or a list of texts, "
        "or call a parser's parse yourself",
        result,
    )
