"""One copy of the server, as a Ray Serve replica that takes requests by a handle."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import ray
from ray import serve
from starlette.types import Message

from relume.server.app import Service
from relume.server.cluster.launch import Replicas
from relume.server.listing import lone_model
from relume.server.process import share_the_gil
from relume.types.errors import RelumeError


@dataclass(frozen=True)
class Forwarded:
    """An HTTP request whose key and size have been checked."""

    method: str
    path: str
    query: bytes
    body: bytes
    prompt: str  # Ray's router looks for this attribute, and prefers the replica that has seen its beginning


class Replica:
    def __init__(self, replicas: Replicas, max_queue: int, queue_bytes: int) -> None:
        load = replicas.load_for_own_task
        model = lone_model(load(), replicas.model, replicas.properties, load, replicas.named_adapters)
        self._service = Service([replace(model, truncates=replicas.truncates)], None, max_queue, queue_bytes)
        share_the_gil()
        _stay_on_loopback()

    async def answer(self, request: Forwarded) -> AsyncIterator[Message]:
        """The application's ASGI messages. Cancelling this call cancels the request."""
        target = {"method": request.method, "path": request.path, "query_string": request.query}
        scope = {"type": "http", "headers": [], **target}
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message] = asyncio.Queue(1)  # while Ray is busy, tokens gather into fewer messages
        received.put_nowait({"type": "http.request", "body": request.body})
        running = asyncio.ensure_future(self._service.app(scope, received.get, sent.put))
        try:
            yield await sent.get()
            more = True
            while more:
                yield (message := await sent.get())
                more = message.get("more_body", False)
        finally:
            running.cancel()

    async def metrics(self) -> tuple[str, str]:
        return serve.get_replica_context().replica_id.unique_id, self._service.metrics().decode()

    async def check_health(self) -> None:
        """Ray replaces a replica that fails this."""
        if not self._service.healthy:
            raise RelumeError("the model no longer runs")


def _stay_on_loopback() -> None:
    """Serve is about to open this replica's gRPC port on every interface, even in a cluster that has only loopback."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        module: Any = import_module("ray.serve._private.replica")
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
