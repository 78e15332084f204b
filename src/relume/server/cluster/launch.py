"""Joining a Ray cluster, or starting one on this machine, and sharing it out among a model's replicas."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch
from urllib.parse import urlsplit

from relume.backends.cores import default_threads
from relume.backends.devices import card_of
from relume.runtime.core import Core
from relume.runtime.properties import Model, Properties
from relume.runtime.retriever import Retriever
from relume.server.loading import load_for_own_task
from relume.types.adapters import NamedAdapters
from relume.types.errors import ConfigError, RelumeError
from relume.types.settings import require

_Result = TypeVar("_Result")

_CARD_RESOURCES = {"cuda": "GPU", "xpu": "GPU", "npu": "NPU"}  # from PyTorch's names to Ray's
_LOCAL_STORE_BYTES = 256 * 2**20  # only requests and answers pass through Ray; weights are mapped from the cache
_LOCAL_SETTINGS = {
    # Despite its name this holds on Linux too. Without it Ray swaps 127.0.0.1 for an address that others can reach.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class Replicas:
    """How many copies of a model to run, and what each takes."""

    count: int
    on_one_host: int  # the most of them, which then share its memory
    model: Model
    properties: Properties
    resources: dict[str, Any]  # as Ray's options name them
    truncates: bool = False  # as a `Listed` model
    named_adapters: NamedAdapters | None = None

    def load(self) -> Core:
        return Core.load(self.model, self.properties, self.on_one_host)

    def load_for_own_task(self) -> Core | Retriever:
        return load_for_own_task(self.model, self.properties, self.on_one_host)

    def try_one(self, use: Callable[[Core], _Result]) -> _Result:
        return self.run_once(lambda: use(self.load()))

    def run_once(self, work: Callable[[], _Result]) -> _Result:
        """For a first load on the cluster: a mistake is then one error, not a replica that restarts for ever."""
        import ray

        task = ray.remote(max_calls=1, **self.resources)(lambda: work())
        with asking_ray("load the model"):
            result: _Result = ray.get(task.remote())
        return result


@contextmanager
def asking_ray(purpose: str) -> Iterator[None]:
    """Makes one line of a failure of Ray's own, and brings back an error that Relume raised in a task."""
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RelumeError | OSError):
            raise error.cause from None
        raise
    except RelumeError:
        raise
    except Exception as error:  # a start that times out raises just this class
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise RelumeError(f"Ray could not {purpose} ({cause}); try again, with --verbose for Ray's log") from error


@contextmanager
def on_ray(address: str | None, count: int, model: str, properties: Properties, verbose: bool) -> Iterator[Replicas]:
    """Without an address, a cluster of this machine alone is started, and stopped afterwards."""
    require(find_spec("ray"), "--replicas needs more packages; run `pip install 'relume[ray]'`")
    if address is None:
        os.environ.update(_LOCAL_SETTINGS)  # Ray reads them when it is imported
    import ray

    log: dict[str, Any] = {"logging_level": logging.INFO if verbose else logging.ERROR, "log_to_driver": verbose}
    try:
        with asking_ray("start"):
            if address is None:
                _start_locally(count * (properties.load.threads or max(1, default_threads() // count)), log)
            else:
                _join(address, log)
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        devices = properties.load.device, properties.tower.load.device
        resources = share_out(nodes, count, properties.load.threads, *devices)
        load = replace(properties.load, threads=resources["num_cpus"], progress=False)
        path = Path(model).expanduser()
        crowd = min(count, max(int(node.get("CPU", 0)) // resources["num_cpus"] for node in nodes))
        place = path.absolute() if os.path.lexists(path) else model
        yield Replicas(count, crowd, place, replace(properties, load=load), resources)
    finally:
        ray.shutdown()


def share_out(nodes: list[dict[str, float]], count: int, threads: int | None, *devices: str) -> dict[str, Any]:
    """The resources of one replica: by default, as many cores as still lets all of them fit.

    Ray shows a process only the card that it was given, so each replica opens its card 0.
    """
    cards = sorted({card for device in devices if (card := _card_resource(device))})

    def room(node: dict[str, float], cores: int) -> float:
        return min(node.get("CPU", 0) // cores, count, *(node.get(card, 0) for card in cards))

    choices = [threads] if threads else range(int(max(node.get("CPU", 0) for node in nodes)), 0, -1)
    for cores in choices:
        if sum(room(node, cores) for node in nodes) >= count:
            custom = {"resources": {"NPU": 1}} if "NPU" in cards else {}
            return {"num_cpus": cores, "num_gpus": int("GPU" in cards), **custom}
    each = f"{threads or 1} cores" + "".join(f" and one {card}" for card in cards)
    raise ConfigError(f"the Ray cluster has no room for {count} replicas of {each}; lower --replicas or --threads")


def _card_resource(device: str) -> str | None:
    kind, index = card_of(device)
    card = _CARD_RESOURCES.get(kind)
    require(not (card and index), f"Ray gives each replica a card of its own; leave the number out of {device!r}")
    return card


def _start_locally(cores: int, log: dict[str, Any]) -> None:
    import ray

    # Even with the dashboard and usage statistics off, Ray's API server asks the clouds' metadata addresses
    # where it runs. Nothing here needs that server.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cores,
            object_store_memory=_LOCAL_STORE_BYTES,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            **log,
        )


def _join(address: str, log: dict[str, Any]) -> None:
    import ray

    require(address not in ("", "local"), "--ray-address must name a running cluster; leave it out to start one here")
    try:
        if (place := urlsplit("//" + address)).port:  # Ray would go on trying a wrong one for minutes
            socket.create_connection((place.hostname, place.port), timeout=10).close()
        ray.init(address, **log)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot join a Ray cluster at {address} ({str(error)[:200]}); check --ray-address") from None
