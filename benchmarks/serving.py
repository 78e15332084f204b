"""Sixteen streaming clients, against the same requests in-process and on llama.cpp: python benchmarks/serving.py GGUF

Every figure is generated tokens a second over whole requests, prompts included. The clients share the machine with
the server. The engines take turns, each run in a new process.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from threading import Thread
from typing import Any

import numpy as np
from engines import CACHE_DIR, THREADS, load

Waves = list[list[list[int]]]  # in each wave, a prompt for each client


@contextmanager
def serving(model: str, *flags: str) -> Iterator[int]:
    """Yields the port of a server on loopback."""
    command = [sys.executable, "-m", "relume", "serve", model, "--port", "0", "--cache-dir", CACHE_DIR, *flags]
    command.append("--no-prompt-cache")  # or a run would find the prompts of the last
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if ready := re.search(r"^Serving .*:(\d+)$", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise SystemExit("the server did not start")
            Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield int(ready[1])
        finally:
            process.send_signal(signal.SIGTERM)


async def send(port: int, path: str, body: dict[str, Any]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A client that costs next to no CPU time, since the server needs all the cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    return reader, writer


async def client(port: int, prompts: tuple[list[int], ...], new_tokens: int) -> None:
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "repetition_penalty": 1}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    for prompt in prompts:
        reader, writer = await send(port, "/v1/completions", fields | {"prompt": prompt})
        response = await reader.read()
        writer.close()
        if f'"completion_tokens":{new_tokens},'.encode() not in response:
            raise RuntimeError(f"asked for {new_tokens} tokens, and got {response[-300:]!r}")


async def clients(port: int, waves: Waves, new_tokens: int) -> None:
    """Each sends its next request when it has read the last."""
    await asyncio.gather(*(client(port, prompts, new_tokens) for prompts in zip(*waves, strict=True)))


def seconds_for(engine: str, model: str, waves: Waves, new_tokens: int) -> float:
    if engine == "server":
        with serving(model, "--threads", str(THREADS), "--no-prompt-lookup") as port:
            asyncio.run(clients(port, [[[100] * 8]], 4))
            began = time.perf_counter()
            asyncio.run(clients(port, waves, new_tokens))
            return time.perf_counter() - began
    runner = load(engine, model, len(waves[0]), len(waves[0][0]) + new_tokens + 32)
    began = time.perf_counter()
    for prompts in waves:
        runner.run(prompts, new_tokens)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peers", nargs="*", default=["llama.cpp", "llama.cpp+flash"])
    for name, default in {"clients": 16, "requests": 2, "prompt-tokens": 64, "new-tokens": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="a client" if name == "requests" else None)
    args = parser.parse_args()

    waves = np.random.default_rng(0).integers(100, 30_000, (args.requests, args.clients, args.prompt_tokens)).tolist()
    rates: dict[str, list[float]] = {engine: [] for engine in ("server", "relume", *args.peers)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for engine in [*rates] * args.rounds:
            seconds = fresh_process.submit(seconds_for, engine, args.model, waves, args.new_tokens).result()
            rates[engine].append(args.requests * args.clients * args.new_tokens / seconds)
    medians = {engine: statistics.median(each) for engine, each in rates.items()}
    for engine, each in rates.items():
        print(f"{engine:16} {medians[engine]:7.1f} tokens/s ({min(each):.1f} to {max(each):.1f})")
    print(f"server / in-process: {medians['server'] / medians['relume']:.0%}")
    if args.peers:
        print(f"server / best peer:  {medians['server'] / max(medians[peer] for peer in args.peers):.2f}x")


if __name__ == "__main__":
    main()
