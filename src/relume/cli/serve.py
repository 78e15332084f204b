"""`relume serve`: the OpenAI API, on one machine or on a Ray cluster."""

from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from relume.cli.options import (
    ChatTemplate,
    ModelArgument,
    ModelOptions,
    RayOptions,
    template_property,
    with_option_groups,
)
from relume.cli.terminal import note
from relume.types.scheduler_config import SchedulerConfig
from relume.types.settings import require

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
    model: ModelArgument,
    *,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, Option(help="Clients must send this.", envvar="RELUME_API_KEY")] = None,
    max_queue: Annotated[int, Option(help="The most requests under way; more get status 429.", min=1)] = 256,
    queue_memory: Annotated[int, Option(help="The most MiB that all requests under way may hold.", min=16)] = 2048,
    grace: Annotated[int, Option(help="The seconds that running answers get after SIGTERM.", min=0)] = 20,
    chat_template: ChatTemplate = None,
    engine: EngineOptions,
    options: ModelOptions,
    ray: RayOptions,
) -> None:
    """Serve a model with OpenAI's API, and a chat page."""
    installed = all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client")))
    require(installed, "the server needs more packages; run `pip install 'relume[server]'`")
    usable = api_key is None or (api_key and all("!" <= character <= "~" for character in api_key))
    require(usable, "--api-key must be printable ASCII without spaces, and not empty")
    require(host, "--host is empty; give an address, such as 0.0.0.0 for every one")

    from relume.runtime.core import Core
    from relume.runtime.properties import read_properties
    from relume.server import process
    from relume.server.app import Service
    from relume.server.listing import lone_model

    scheduler = engine.scheduler_config(options.kv_cache_size)
    keywords = options.properties(lookup_by_default=True) | template_property(chat_template)
    properties = read_properties((), (), keywords | {"scheduler_config": scheduler})
    queue_bytes = queue_memory * 2**20
    with process.listen(host, port) as listener, ExitStack() as stack:
        if ray.replicas:
            from relume.server.cluster.launch import on_ray

            replicas = stack.enter_context(on_ray(ray.ray_address, ray.replicas, model, properties, options.verbose))
            from relume.server.cluster.proxy import deployed

            name, report = replicas.try_one(lambda core: (core.name, core.load_report))
            proxy = stack.enter_context(deployed(replicas, api_key, max_queue, queue_bytes, options.verbose))
            app: Any = proxy
            cancel_all = proxy.cancel_all
        else:
            core = Core.load(model, properties)
            name, report = core.name, core.load_report
            service = Service([lone_model(core, model, properties)], api_key, max_queue, queue_bytes)
            stack.callback(service.close)
            app, cancel_all = service.app, service.exchanges.cancel_all
            process.share_the_gil()
        options.report(report)
        ready = f"Serving {name} at {process.address_of(listener)}"
        process.run(app, listener, grace, cancel_all, lambda: note(ready, dim=False), options.verbose)
