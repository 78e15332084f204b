"""Requests of every API, a tenth hostile, with a fifth of the clients dropping out: python benchmarks/soak.py MODEL

Fails if a request hangs or gets a wrong answer, if memory goes on growing, or if a KV block or some of
the queue's memory does not return.
It reads the server's memory from /metrics, which has it on Linux only. Memory levels off once the prefix cache has its
1 GiB; a toy model never gets that far, so give it --no-prefix-caching.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from http.client import HTTPConnection
from typing import Any

from hostile_requests import KINDS, hostile_request
from serving import send, serving

WORDS = ["why", "is", "the", "sky", "blue", "quick", "brown", "fox", "one", "two", "Café", "日本語", "😀", "<|im_end|>"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
EXTRAS = [
    {},
    {"temperature": 0},
    {"n": 3, "top_p": 0.9},
    {"stop": ["e ", "\n"], "frequency_penalty": 0.5},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}},
]
CHAT_EXTRAS = [{"logprobs": True, "top_logprobs": 5}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}]
COMPLETION_EXTRAS = [{"echo": True, "logprobs": 2}, {"prompt": [[5, 6, 7], [8, 9]]}]
MISTAKES = [{"temperature": -1}, {"stop": "\ud83d"}, {"logit_bias": {"999999999": 1}}]
ERROR = b'"error":[{"]'
ENDINGS = {  # the patterns of a whole answer and of a stream
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions"), (b'"usage":{', rb"data: \[DONE]")),
    "/v1/responses": (b'"usage":{', rb"event: response\.(completed|incomplete)"),
    "/v1/messages": (b'"usage":{', b"event: message_stop"),
    **dict.fromkeys(("/api/chat", "/api/generate"), (b'"done":true', b'"done":true')),
}
HOSTILE_SHARE = 0.1
READINGS = 10
MOST_GROWTH = 0.05  # of resident memory, over the second half


def in_other_api(rng: random.Random, system: str, text: str, tokens: int) -> tuple[str, dict[str, Any]]:
    question = {"role": "user", "content": text}
    options, place = {"num_predict": tokens, "seed": rng.randrange(99)}, {"type": "json_schema", "schema": SCHEMA}
    function, tool = {"type": "function"} | TOOLS[0]["function"], {"name": "weather", "input_schema": SCHEMA}
    forms = {  # for each path, a body and the extras that it may have
        "/v1/responses": (
            {"instructions": system, "input": [question], "max_output_tokens": tokens},
            [{"tools": [function]}, {"tools": [function], "tool_choice": "required"}, {"text": {"format": place}}],
        ),
        "/v1/messages": (
            {"system": system, "messages": [question], "max_tokens": tokens},
            [{"tools": [tool]}, {"tools": [tool], "tool_choice": {"type": "any"}}, {"output_format": place}],
        ),
        "/api/chat": (
            {"messages": [{"role": "system", "content": system}, question], "options": options},
            [{"tools": TOOLS}, {"format": SCHEMA}, {"logprobs": True, "top_logprobs": 5}],
        ),
        "/api/generate": (
            {"prompt": system + text, "options": options},
            [{"raw": True}, {"context": [5, 6, 7]}, {"format": "json"}],
        ),
    }
    body, extras = forms[path := rng.choice(list(forms))]
    return path, body | rng.choice([{}, *extras])


def make_request(rng: random.Random, endless: bool) -> tuple[str, dict[str, Any], int]:
    """A path, a body and the status that it must get. Only OpenAI's chat and completions can ignore EOS."""
    shared = f"You are assistant number {rng.randrange(4)}. " * 4
    text = " ".join(rng.choices(WORDS, k=rng.choice([3, 3, 10, 10, 30, 150])))
    tokens, stream = 10**6 if endless else rng.randint(1, 48), rng.random() < 0.6
    if rng.random() < 0.5:
        path, body = in_other_api(rng, shared, text, tokens)
        return (path, body | {"stream": 1}, 400) if rng.random() < 0.05 else (path, body | {"stream": stream}, 200)
    body = {"max_tokens": tokens, "ignore_eos": endless, "stream": stream, "seed": rng.randrange(99)}
    if rng.random() < 0.6:
        path, messages = (
            "/v1/chat/completions",
            [{"role": "system", "content": shared}, {"role": "user", "content": text}],
        )
        body |= {"messages": messages} | rng.choice(EXTRAS + CHAT_EXTRAS)
    else:
        path = "/v1/completions"
        body |= {"prompt": shared + text} | rng.choice(EXTRAS + COMPLETION_EXTRAS)
    return (path, body | rng.choice(MISTAKES), 400) if rng.random() < 0.05 else (path, body, 200)


async def run_hostile(port: int, rng: random.Random, patience: float) -> str:
    """It must be answered or refused. Some stall in the middle of their upload, and then leave."""
    path, data = hostile_request(kind := rng.choice(list(KINDS)))
    stalls = rng.random() < 0.2
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n".encode())
    writer.write(data[: len(data) // 2] if stalls else data)
    try:
        async with asyncio.timeout(patience):
            if stalls:
                await asyncio.sleep(2 * rng.random())
                return "hostile, stalled"
            status = (await reader.readline())[9:12].decode()
    except TimeoutError:
        return f"FAILED: {kind} hung"
    finally:
        writer.transport.abort()
    return f"hostile, {status}" if status in ("200", "400", "413", "429") else f"FAILED: {kind} got {status}"


async def run_one(port: int, number: int, patience: float) -> str:
    rng = random.Random(number)
    if rng.random() < HOSTILE_SHARE:
        return await run_hostile(port, rng, patience)
    drops_out = rng.random() < 0.2
    path, body, status = make_request(rng, endless=drops_out)
    reader, writer = await send(port, path, body)
    try:
        async with asyncio.timeout(patience):
            if drops_out:
                await (reader.read(1) if body["stream"] and rng.random() < 0.7 else asyncio.sleep(rng.random() / 5))
                return "dropped out"
            response = await reader.read()
    except TimeoutError:
        return "FAILED: hung"
    finally:
        writer.transport.abort()
    ending = ERROR if status == 400 else ENDINGS[path][body["stream"]]
    if (
        int(response[9:12] or 0) == status
        and re.search(ending, response)
        and (status == 400 or not re.search(ERROR, response))
    ):
        return "answered" if status == 200 else "refused, rightly"
    print(f"request {number}: {json.dumps(body)[:300]} got {response[-300:]!r}", file=sys.stderr)
    return "FAILED: wrong answer"


def metrics(port: int) -> dict[str, float]:
    (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
    lines = re.findall(r"^(\w+) (\S+)$", connection.getresponse().read().decode(), re.MULTILINE)
    return {name.removeprefix("relume_"): float(value) for name, value in lines}


async def soak(port: int, requests: int, clients: int, patience: float) -> tuple[Counter[str], list[float]]:
    outcomes, memory, numbers = Counter[str](), [], iter(range(requests))

    async def client() -> None:
        for number in numbers:
            outcomes[await run_one(port, number, patience)] += 1
            if outcomes.total() % max(1, requests // READINGS) == 0:
                memory.append(metrics(port)["process_resident_memory_bytes"] / 2**20)

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `relume serve`.")
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--patience", type=float, default=120, help="the seconds after which a request has hung")
    args, flags = parser.parse_known_args()

    with serving(args.model, *flags) as port:
        began = time.perf_counter()
        outcomes, memory = asyncio.run(soak(port, args.requests, args.clients, args.patience))
        seconds = time.perf_counter() - began
        time.sleep(2)  # for the step that follows the last drop-out
        before = metrics(port)
        time.sleep(5)
        after = metrics(port)
    held = "requests_running", "requests_waiting", "kv_cache_usage_ratio", "queue_memory_bytes"
    left = {name: before[name] for name in held}
    growth = memory[-1] / memory[len(memory) // 2 - 1] - 1
    print(f"{args.requests} requests in {seconds:.0f} s: {dict(outcomes)}")
    print(f"resident MiB: {' '.join(f'{each:.0f}' for each in memory)} ({growth:+.1%} in the second half)")
    print(f"left behind: {left}")
    print(f"idle CPU: {(after['process_cpu_seconds_total'] - before['process_cpu_seconds_total']) / 5:.1%} of a core")
    sys.exit(any(name.startswith("FAILED") for name in outcomes) or any(left.values()) or growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
