"""`relume serve`: the APIs of OpenAI, Anthropic and Ollama, on one machine or on a Ray cluster."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from relume.cli.options import (
    ChatTemplate,
    ModelOptions,
    Pooling,
    RayOptions,
    template_property,
    with_option_groups,
)
from relume.cli.terminal import note
from relume.types.adapters import NamedAdapters
from relume.types.metrics import LoadReport
from relume.types.scheduler_config import SchedulerConfig
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.runtime.properties import Properties
    from relume.server.catalog import Listed
    from relume.server.cluster.launch import Replicas
    from relume.server.listing import Place

_ENGINE = "Engine"  # a panel of --help


@dataclass(frozen=True)
class EngineOptions:
    max_batched_tokens: Annotated[
        int,
        Option(help="The most tokens in a step; fewer keep streams smoother.", min=1, max=512, rich_help_panel=_ENGINE),
    ] = 256
    no_prefix_caching: Annotated[
        bool, Option("--no-prefix-caching", help="Compute every prompt afresh.", rich_help_panel=_ENGINE)
    ] = False

    def scheduler_config(self, kv_cache_size: int | None) -> SchedulerConfig:
        return SchedulerConfig(
            max_num_batched_tokens=self.max_batched_tokens,
            cache_size=kv_cache_size or 0,
            enable_prefix_caching=not self.no_prefix_caching,
        )


@with_option_groups
def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL",
            help="GGUF files, Hugging Face folders, hub names as in owner/name:Q4_K_M, or a folder of models.",
        ),
    ],
    *,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, Option(help="Clients must send this.", envvar="RELUME_API_KEY")] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let web pages of this origin, or * for all, use the server. May be repeated."),
    ] = None,
    model_memory: Annotated[
        float | None,
        Option(metavar="GIB", help="What loaded models may take together. Default: 2/3 of the memory.", min=0),
    ] = None,
    max_queue: Annotated[int, Option(help="The most requests under way; more get status 429.", min=1)] = 256,
    queue_memory: Annotated[int, Option(help="The most MiB that all requests under way may hold.", min=16)] = 2048,
    grace: Annotated[int, Option(help="The seconds that running answers get after SIGTERM.", min=0)] = 20,
    truncate_inputs: Annotated[
        bool, Option("--truncate-inputs", help="Cut texts too long to embed or rank, unless a request says no.")
    ] = False,
    pooling: Pooling = None,
    chat_template: ChatTemplate = None,
    lora_model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=ADAPTER", help="Also serve the model with this adapter, under this name. May be repeated."
        ),
    ] = None,
    engine: EngineOptions,
    options: ModelOptions,
    ray: RayOptions,
) -> None:
    """Serve models with the APIs of OpenAI, Anthropic and Ollama, and a chat page."""
    installed = all(map(find_spec, ("starlette", "uvicorn", "httptools", "pydantic", "prometheus_client")))
    require(installed, "the server needs more packages; run `pip install 'relume[server]'`")
    usable = api_key is None or (api_key and all("!" <= character <= "~" for character in api_key))
    require(usable, "--api-key must be printable ASCII without spaces, and not empty")
    require(host, "--host is empty; give an address, such as 0.0.0.0 for every one")
    of_one_model = {
        "--replicas": ray.replicas,
        "--chat-template": chat_template,
        "--draft-model": options.draft_model,
        "--mmproj": options.mmproj,
        "--lora": options.lora or None,
        "--lora-model": lora_model or None,
    }
    lone_flag = next((flag for flag, value in of_one_model.items() if value is not None), None)
    require(len(models) == 1 or not lone_flag, f"{lone_flag} goes with one model, not with {len(models)}")

    from relume.cli.lora import read_named_adapters
    from relume.runtime.properties import read_properties
    from relume.server import process
    from relume.server.app import Service
    from relume.server.listing import Place, default_model_memory, find_places
    from relume.server.origins import OriginGuard, read_origin

    origins = [read_origin(origin) for origin in allow_origin or ()]
    scheduler = engine.scheduler_config(options.kv_cache_size)
    keywords = options.properties(interactive=True) | template_property(chat_template)
    properties = replace(read_properties((), (), keywords | {"scheduler_config": scheduler}), pooling=pooling)
    named = read_named_adapters(lora_model or (), properties.adapters)
    queue_bytes = queue_memory * 2**20
    with process.listen(host, port) as listener, ExitStack() as stack:
        if ray.replicas:
            from relume.server.cluster.launch import on_ray

            cluster = on_ray(ray.ray_address, ray.replicas, models[0], properties, options.verbose)
            replicas = replace(stack.enter_context(cluster), truncates=truncate_inputs, named_adapters=named)
            from relume.server.cluster.proxy import deployed

            name, report = replicas.run_once(partial(_try_out, replicas))
            options.report(report)
            proxy = stack.enter_context(deployed(replicas, api_key, max_queue, queue_bytes, options.verbose))
            app: Any = proxy
            cancel_all = proxy.cancel_all
        else:
            listed = _list([Place(models[0])] if lone_flag else find_places(models), properties, named, options)
            listed = [replace(each, truncates=truncate_inputs) for each in listed]
            model_bytes = default_model_memory(properties) if model_memory is None else model_memory * 2**30
            service = Service(listed, api_key, max_queue, queue_bytes, model_bytes)
            stack.callback(service.close)
            name = listed[0].card.name if len(listed) == 1 else f"{len(listed)} models"
            app, cancel_all = service.app, service.exchanges.cancel_all
            process.share_the_gil()
        app = OriginGuard(app, origins, has_key=api_key is not None)
        ready = f"Serving {name} at {process.address_of(listener)}"
        process.run(app, listener, grace, cancel_all, lambda: note(ready, dim=False), options.verbose)


def _try_out(replicas: "Replicas") -> tuple[str, LoadReport]:
    from relume.server.listing import check_named_adapters

    check_named_adapters(core := replicas.load_for_own_task(), replicas.named_adapters or {})
    core.engine.warm_up()  # a card may have room for the weights, yet none for a step
    return core.name, core.load_report


def _list(
    places: "list[Place]", properties: "Properties", named: NamedAdapters, options: ModelOptions
) -> "list[Listed]":
    from relume.server.listing import lone_model, several_models
    from relume.server.loading import load_for_own_task

    if len(places) == 1:
        load = partial(load_for_own_task, places[0].model, properties)
        core = load()
        options.report(core.load_report)
        return [lone_model(core, places[0].model, properties, load, named)]
    listed = several_models(places, properties)
    for each in listed:
        note(each.card.name + ", which also answers to any other name" * each.is_default)
    return listed
