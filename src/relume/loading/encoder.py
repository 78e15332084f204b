"""From whatever names an embedder or a reranker to an encoder that is ready to run."""

import os
from dataclasses import asdict, dataclass
from functools import partial

from relume.backends.backend import Backend
from relume.formats.checkpoint import Checkpoint
from relume.loading.loader import Loader
from relume.loading.options import LoadOptions
from relume.loading.placement import is_quantized, place
from relume.loading.recipe import Recipe
from relume.loading.sentence_files import TextSettings
from relume.loading.tasks import retrieval_task
from relume.loading.vetting import plan_from_headers
from relume.models.config_json import from_json, to_json
from relume.models.encoder import Encoder, Task
from relume.sources.resolve import Source, resolve
from relume.text.spec import SPEC_VERSION, read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.metrics import LoadReport


@dataclass(frozen=True)
class LoadedEncoder:
    name: str
    task: Task
    encoder: Encoder
    backend: Backend
    tokenizer: Tokenizer
    settings: TextSettings
    report: LoadReport
    weight_bytes: int  # as converted


def load_encoder(
    model: str | os.PathLike[str] | bytes, options: LoadOptions, task: Task | None = None
) -> LoadedEncoder:
    """Load a GGUF file or its bytes, a folder or a hub name. Without `task`, it is the model's own."""
    loader, backend = Loader(options), options.open_backend()
    with loader.stages.timing("read"):
        check = partial(check_encoder, options=options, task=task)
        source = resolve(model, options.progress, check=check, refresh=options.refresh)
        chosen = task or retrieval_task(source) or "embed"

    def read_recipe(checkpoint: Checkpoint) -> Recipe:
        from relume.loading.encoder_plan import plan_encoder

        plan = plan_encoder(source, checkpoint, chosen)
        with loader.stages.timing("tokenizer"):
            spec = read_tokenizer_spec(source, checkpoint, bool(options.cache_dir))
        return Recipe(plan, {"config": to_json(plan.config), "settings": asdict(plan.settings)}, spec)

    part = loader.load(source, "encoder", read_recipe, backend, {"tokenizer": SPEC_VERSION, "task": chosen})
    loader.tune(backend, part.weights)
    assert part.tokenizer is not None
    return LoadedEncoder(
        source.name,
        chosen,
        Encoder(from_json(part.details["config"]), part.weights),
        backend,
        Tokenizer.from_spec(part.tokenizer),
        TextSettings(**part.details["settings"]),
        loader.report(source.name),
        part.weight_bytes,
    )


def check_encoder(preview: Source, options: LoadOptions, task: Task | None = None) -> None:
    """Refuse a model that cannot be run, before its weights are downloaded."""
    from relume.loading.encoder_plan import find_family, plan_encoder

    metadata = preview.read_metadata()
    chosen = task or retrieval_task(preview, metadata) or "embed"
    find_family(preview, metadata, chosen)  # needs no request for each shard
    checkpoint, plan = plan_from_headers(preview, lambda checkpoint: plan_encoder(preview, checkpoint, chosen))
    if options.quantize and is_quantized(plan):
        place(plan, options.open_backend(), options.quantize)  # refuses to quantise twice
    read_tokenizer_spec(preview, checkpoint)
