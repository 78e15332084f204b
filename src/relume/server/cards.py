"""What the server says of a model. It comes from the files' headers, so that listing models loads none."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from relume.answers.formats import thought_format_of
from relume.backends.devices import is_native
from relume.loading.encoder_plan import EncoderPlan, plan_encoder
from relume.loading.placement import is_quantized, place
from relume.loading.tasks import retrieval_task
from relume.loading.vetting import plan_decoder, plan_from_headers
from relume.loading.vision import find_own_tower, plan_preview
from relume.models.plan import ModelPlan
from relume.models.towers.config import TowerConfig
from relume.runtime.properties import Properties
from relume.sources import gguf_names
from relume.sources.hub import Fetching
from relume.sources.resolve import Source, resolve
from relume.text.spec import read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError


class Task(Enum):
    """What a model is for. The values go in messages."""

    GENERATE = "text generation"
    EMBED = "embeddings"
    RERANK = "reranking"


@dataclass(frozen=True)
class ModelCard:
    name: str
    context_length: int
    chat_template: str = ""
    reads_pictures: bool = False
    fills_gaps: bool = False  # in code, between a prefix and a suffix
    weight_bytes: int = 0  # as converted, with a vision tower's
    architecture: str = ""
    file_format: str = ""
    parameters: int = 0
    tensor_type: str = ""  # as the file's name has it, or else that of most weights
    is_quantized: bool = False  # in its files
    modified: float = 0.0  # as `time.time`
    on_accelerator: bool = False
    task: Task = Task.GENERATE
    dimensions: int = 0  # of an embedder's vectors
    parent: str = ""  # of a named adapter: the model that it adapts
    bos_token: str = ""
    eos_token: str = ""
    pad_token: str = ""

    @property
    def capabilities(self) -> list[str]:
        if self.task is not Task.GENERATE:
            return ["embedding" if self.task is Task.EMBED else "rerank"]
        chats, thinks = bool(self.chat_template), bool(thought_format_of(self.chat_template))
        able = {"chat": chats, "tools": chats, "thinking": thinks, "vision": self.reads_pictures}
        able["insert"] = self.fills_gaps
        return [name for name in able if able[name]]


def read_card(source: Source, properties: Properties, tokenizer: Tokenizer | None = None) -> ModelCard:
    """Raises if the model cannot be run. Giving its `tokenizer` saves reading that again."""
    if task := retrieval_task(source):
        checkpoint, encoder = plan_from_headers(source, lambda checkpoint: plan_encoder(source, checkpoint, task))
        tokenizer = tokenizer or Tokenizer.from_spec(read_tokenizer_spec(source, checkpoint))
        card = _with_tokens(_weights_card(source, encoder, encoder.settings.max_length, properties), tokenizer)
        if task == "rerank":
            return replace(card, task=Task.RERANK)
        width = encoder.config.pooled_by(properties.pooling).output_width
        return replace(card, task=Task.EMBED, dimensions=encoder.settings.dimensions or width)
    checkpoint, plan = plan_decoder(source)
    tokenizer = tokenizer or Tokenizer.from_spec(read_tokenizer_spec(source, checkpoint))
    card = _with_tokens(_weights_card(source, plan, plan.config.context_length, properties), tokenizer)
    tower_bytes = _tower_bytes(source, plan.config.width, properties)
    return replace(
        card,
        chat_template=tokenizer.chat_template,
        reads_pictures=bool(tower_bytes),
        fills_gaps=bool(tokenizer.infill_token_ids),
        weight_bytes=card.weight_bytes + tower_bytes,
    )


def _weights_card(source: Source, plan: ModelPlan | EncoderPlan, own_context: int, properties: Properties) -> ModelCard:
    """What holds for a model of any task."""
    placement = place(plan, properties.load.open_backend(), None if is_quantized(plan) else properties.load.quantize)
    values = Counter[str]()
    for run in (run for runs in placement.matrices.values() for run in runs):
        values[run.type] += run.rows * run.columns
    weights = source.files.get("weights.0")  # a model that is still on the hub has none
    return ModelCard(
        source.name,
        min(own_context, properties.load.max_context or own_context),
        weight_bytes=placement.size,
        architecture=plan.config.architecture,
        file_format=source.kind,
        parameters=values.total(),
        tensor_type=(is_quantized(plan) and gguf_names.quantization(source.name)) or values.most_common(1)[0][0],
        is_quantized=is_quantized(plan),
        modified=weights.stat().st_mtime if isinstance(weights, Path) else time.time(),
        on_accelerator=not is_native(properties.load.device),
    )


def _with_tokens(card: ModelCard, tokenizer: Tokenizer) -> ModelCard:
    bos, eos, pad = tokenizer.get_bos_token(), tokenizer.get_eos_token(), tokenizer.get_pad_token()
    return replace(card, bos_token=bos, eos_token=eos, pad_token=pad)


def _tower_bytes(source: Source, width: int, properties: Properties) -> int:
    """0 if it has none that Relume runs. Such a model still serves text, and a picture's request hears why."""

    def misfit(tower: TowerConfig) -> str | None:
        return None if tower.output_width == width else f"the model takes embeddings of {width} values"

    options = properties.tower
    try:
        if options.mmproj is None:
            holder = find_own_tower(source, misfit, Fetching(download=False))
        else:
            holder = resolve(options.mmproj, download=False)
        return place(plan_preview(holder), options.load.open_backend(), None).size if holder else 0
    except ModelError:
        return 0
