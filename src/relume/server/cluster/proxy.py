"""The server on Ray Serve: this process takes HTTP requests, and Ray hands each to a replica."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relume.server.apis import dialect_of
from relume.server.auth import check_key
from relume.server.budget import Account, MemoryBudget
from relume.server.cluster.affinity import routing_text
from relume.server.cluster.launch import Replicas, asking_ray
from relume.server.cluster.replica import Forwarded, Replica
from relume.server.errors import ApiError, as_api_error, queue_full
from relume.server.json_size import checked_size
from relume.server.page import PAGE_FILES
from relume.server.preparation import off_loop
from relume.server.transport import client_left, json_response, read_body

# Its public name, in ray.serve.llm, cannot be imported without vLLM.
_ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
_IMBALANCE = 4  # once a replica has this many requests more than another, load counts and prefixes do not
_BROADCAST_SECONDS = 5


@contextmanager
def deployed(
    replicas: Replicas, api_key: str | None, max_queue: int, queue_bytes: int, verbose: bool
) -> Iterator["Proxy"]:
    router = RequestRouterConfig(
        request_router_class=_ROUTER, request_router_kwargs={"imbalanced_threshold": _IMBALANCE, "do_eviction": True}
    )
    deployment = serve.deployment(
        num_replicas=replicas.count,
        ray_actor_options=replicas.resources,
        max_ongoing_requests=max_queue,
        max_queued_requests=max_queue,
        request_router_config=router,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
    )(Replica)
    log = {"log_level": "INFO" if verbose else "ERROR", "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.INFO if verbose else logging.ERROR)
    name = f"relume-{os.urandom(4).hex()}"  # a cluster may have other applications
    with asking_ray("start Serve"):
        serve.start(proxy_location="Disabled", logging_config=log)
    try:
        application = deployment.bind(replicas, max_queue, queue_bytes)
        with asking_ray("start the replicas"):
            handle = serve.run(application, name=name, route_prefix=None, logging_config=log)
        yield Proxy(handle, api_key, max_queue, MemoryBudget(queue_bytes))
    finally:
        with asking_ray("stop the replicas"):
            serve.delete(name)


class Proxy:
    """An ASGI application."""

    def __init__(self, handle: Any, api_key: str | None, max_queue: int, budget: MemoryBudget) -> None:
        self._handle, self._api_key, self._max_queue, self._budget = handle, api_key, max_queue, budget
        self._arriving = 0  # requests that Ray does not yet count
        self._answer = handle.options(method_name="answer", stream=True)
        self._endings: set[asyncio.Future[ApiError]] = set()  # one for each request under way

    def cancel_all(self, failure: ApiError) -> None:
        for ending in self._endings:
            if not ending.done():
                ending.set_result(failure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path, relay = Request(scope, receive), scope["path"], _Relay(send)
        account = Account(self._budget)
        try:
            if path in ("/health", "/metrics"):
                await (await self._ask_all_replicas(path))(scope, receive, send)
                return
            if path not in PAGE_FILES:
                check_key(request, self._api_key)
            await self._forward(await self._receive(request, account), receive, relay)
        except Exception as error:
            failure, dialect = _explain(error), dialect_of(path)
            if relay.streaming:
                await send({"type": "http.response.body", "body": dialect.error_events(failure)})
            else:
                await dialect.error_response(failure)(scope, receive, send)
        finally:
            account.close()

    async def _receive(self, request: Request, account: Account) -> Forwarded:
        if self._arriving >= self._max_queue:
            raise queue_full(self._max_queue)
        self._arriving += 1
        try:
            body = await read_body(request, account)
            account.hold("body", 3 * len(body))  # sizing it takes two copies
            account.hold("body", len(body) + (await off_loop(lambda: checked_size(body))).memory)
            text = await off_loop(lambda: routing_text(body))
        finally:
            self._arriving -= 1
        account.hold("body", 2 * len(body))  # with Ray's copy
        return Forwarded(request.method, request.scope["path"], request.scope["query_string"], body, text)

    async def _forward(self, request: Forwarded, receive: Receive, relay: "_Relay") -> None:
        messages = self._answer.remote(request)
        self._endings.add(ending := asyncio.get_running_loop().create_future())
        passing, left = asyncio.create_task(relay.pass_on(messages)), asyncio.create_task(client_left(receive))
        try:
            await asyncio.wait([passing, left, ending], return_when=asyncio.FIRST_COMPLETED)
            if passing.done():
                passing.result()
            elif not relay.complete:
                messages.cancel()
                raise (left if left.done() else ending).result()
        finally:
            self._endings.remove(ending)
            passing.cancel()
            left.cancel()

    async def _ask_all_replicas(self, path: str) -> Response:
        try:
            async with asyncio.timeout(_BROADCAST_SECONDS):
                answers = await self._handle.broadcast("metrics").results_async(return_exceptions=True)
        except TimeoutError:
            answers = []
        texts: dict[str, str] = dict(answer for answer in answers if isinstance(answer, tuple))
        if not texts:
            raise ApiError("no replica answers; Ray is starting new ones", 503)
        if path == "/health":
            return json_response({"status": "ok", "replicas": len(texts)})
        return Response(_merged(texts), media_type=CONTENT_TYPE_LATEST)


class _Relay:
    def __init__(self, send: Send) -> None:
        self._send, self.streaming, self.complete = send, False, False

    async def pass_on(self, messages: Any) -> None:
        """The status waits for the first of the body, so that a replica's death before that can still change it."""
        start = await anext(messages)
        async for message in messages:
            if not self.streaming:
                self.streaming = True
                await self._send(start)
            self.complete = not message.get("more_body")
            await self._send(message)
            if self.complete:
                return


def _explain(error: Exception) -> ApiError:
    if isinstance(error, BackPressureError):
        return ApiError("all replicas are at their limit of requests; try again shortly", 429, code="queue_full")
    if isinstance(error, RayError | RayServeException):
        return ApiError("the replica that had this request is gone; send it again", 503, code="replica_lost")
    return as_api_error(error)


def _merged(texts: dict[str, str]) -> bytes:
    """The metrics of all replicas, told apart by a label."""
    merged: dict[str, Metric] = {}
    for replica, text in texts.items():
        for family in text_string_to_metric_families(text):
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
    return generate_latest(SimpleNamespace(collect=merged.values))
