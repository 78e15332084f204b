"""Two replicas on a Ray cluster of this machine."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import Mock

import openai
import pytest

from relume.cli.main import main
from relume.server.cluster.launch import share_out
from relume.types.errors import ConfigError, RelumeError
from tests.support.server import serving, until
from tests.support.tiny_models import tiny_model

ENDLESS = {"max_tokens": 10**5, "extra_body": {"ignore_eos": True}}
HOLD_A_CLUSTER = """
from relume.runtime.properties import Properties
from relume.server.cluster.launch import on_ray

with on_ray(None, 2, "", Properties(), verbose=False):
    import ray

    print(ray.get_runtime_context().gcs_address, flush=True)
    input()
"""


def on_ray(test):
    return pytest.mark.ray(pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")(test))


def descendants(process, title=""):
    import_module("ray")  # which brings psutil
    psutil, found = import_module("psutil"), []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if " ".join(child.cmdline()).startswith(title) else []
    return found


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Ray keeps a token in the home folder."""
    return os.environ | {"HOME": str(tmp_path_factory.mktemp("home")), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("llama", max_position_embeddings=2**17).save(tmp_path_factory.mktemp("ray") / "model")


@on_ray
def test_a_batch_loses_no_row_when_a_replica_is_killed(model, environment, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"Row {number}\n" for number in range(160)))
    arguments = ["batch", str(model), str(prompts), "--max-new-tokens", "100", "--temperature", "1", "--threads", "1"]
    (template := tmp_path / "template.jinja").write_text("Question: {{ messages[0].content }} Answer:")
    arguments += ["--chat-template", str(template), "--concurrency", "2", "--cache-dir", str(tmp_path / "cache")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_CLUSTER], env=environment, **pipes) as cluster:
        assert main([*arguments, "-o", str(alone := tmp_path / "alone.jsonl")]) == 0
        address, spread = cluster.stdout.readline().strip(), tmp_path / "spread.jsonl"
        assert address.startswith("127.0.0.1:")
        command = [
            sys.executable,
            "-m",
            "relume",
            *arguments,
            "-o",
            spread,
            "--replicas",
            "2",
            "--ray-address",
            address,
        ]
        batch = subprocess.Popen(command, env=environment)
        try:
            until(lambda: spread.exists() and spread.stat().st_size, seconds=120)
            descendants(cluster, "ray::MapWorker")[0].kill()
            assert spread.read_bytes().count(b"\n") < 160
            assert batch.wait(120) == 0
        finally:
            batch.kill()
            cluster.communicate("\n")
    assert spread.read_bytes() == alone.read_bytes()


@on_ray
def test_a_server_routes_by_prefix_and_outlives_a_replica(model, environment):
    with serving(model, "--replicas", "2", "--grace", "0", api_key="sesame", env=environment) as server:
        processes, replicas = descendants(server.process), descendants(server.process, "ray::ServeReplica")
        assert server.call("/health") == (200, {"status": "ok", "replicas": 2})
        assert server.call("/v1/models", headers={})[0] == 401
        assert server.call("/v1/completions", b"{")[0] == 400
        assert [server.call(f"/v1/responses/resp_0{query}")[0] for query in ("", "?stream=true")] == [404, 400]
        assert "<title>Relume" in server.call("/", headers={})[1]

        sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        first, second = ({each.path for each in one.memory_maps() if "/cache/" in each.path} for one in replicas)
        assert first == second != set()

        def ask(topic, number):
            return server.complete(f"{topic} " * 50 + str(number), temperature=0)

        answers = {(topic, number): ask(topic, number) for number in range(4) for topic in ("sky", "fox", "dog")}
        for (_, number), answer in answers.items():
            assert (answer.usage.prompt_tokens_details.cached_tokens >= 50) == (number > 0)
        assert all(server.samples("generated_tokens_total"))

        streams = [server.complete("One prompt for all", **ENDLESS, stream=True) for _ in range(8)]
        assert all(server.samples("requests_running")), "load did not outweigh the prefix"
        for stream in streams:
            stream.close()
        server.until_idle()

        stream = server.complete(**ENDLESS, stream=True)
        busy = max(replicas, key=lambda replica: replica.cpu_percent(0.5))
        busy.kill()
        with pytest.raises(openai.APIError, match="replica that had this request is gone"):
            list(stream)
        for (topic, number), answer in answers.items():
            assert ask(topic, number).choices == answer.choices
        until(lambda: server.call("/health")[1].get("replicas") == 2)

        stream = server.complete(**ENDLESS, stream=True)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


@on_ray
def test_an_address_without_a_cluster_is_one_line(model, capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert main(["serve", str(model), "--port", "0", "--replicas", "2", "--ray-address", address]) == 1
    assert capsys.readouterr().err.endswith("check --ray-address\n")


@pytest.fixture
def no_cluster(monkeypatch):
    """Nothing starts, and a task runs in this process."""
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
        monkeypatch.setenv(name, "0")  # as the command will, but for this test only
    for name in ("ray.init", "ray.serve.start", "ray.serve.run", "ray.serve.delete"):
        monkeypatch.setattr(name, lambda *arguments, **options: None)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2.0}}])
    monkeypatch.setattr("ray.remote_function.RemoteFunction._remote", lambda task, **options: task._function())
    monkeypatch.setattr("ray.get", lambda result: result)


@on_ray
@pytest.mark.parametrize(
    ("command", "failing", "purpose"),
    [
        ("serve", "ray.init", "start"),
        ("batch", "ray.init", "start"),
        ("serve", "ray.get", "load the model"),
        ("serve", "ray.serve.start", "start Serve"),
        ("serve", "ray.serve.run", "start the replicas"),
        ("batch", "ray.data.from_items", "run the replicas"),
    ],
)
def test_a_failure_of_ray_is_one_line(command, failing, purpose, no_cluster, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(failing, Mock(side_effect=Exception("The node timed out.\nAnd pages of its log.")))
    (prompts := tmp_path / "prompts.txt").write_text("Hello\n")
    more = ["--port", "0"] if command == "serve" else [str(prompts), "-o", str(tmp_path / "out.jsonl")]
    assert main([command, str(model), *more, "--replicas", "2"]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith(f"error: Ray could not {purpose} (The node timed out.); try again")


@on_ray
def test_a_warm_up_that_fails_is_one_line_before_any_replica_starts(no_cluster, model, monkeypatch, capsys):
    monkeypatch.setattr("relume.engine.engine.Engine.warm_up", Mock(side_effect=RelumeError("too little memory")))
    monkeypatch.setattr("ray.serve.start", Mock(side_effect=AssertionError))
    assert main(["serve", str(model), "--port", "0", "--replicas", "2"]) == 1
    assert capsys.readouterr().err.endswith("error: too little memory\n")


def test_a_replica_gets_as_many_cores_as_lets_all_fit():
    nodes = [{"CPU": 16.0, "GPU": 1.0}, {"CPU": 6.0}, {}]
    assert [share_out(nodes, count, None, "CPU")["num_cpus"] for count in (1, 2, 3, 22)] == [16, 8, 6, 1]
    assert share_out(nodes, 1, 2, "CUDA") == {"num_cpus": 2, "num_gpus": 1}
    for count, threads, device in ((23, None, "CPU"), (2, 9, "CPU"), (2, None, "GPU")):
        with pytest.raises(ConfigError, match=f"no room for {count} replicas"):
            share_out(nodes, count, threads, device)


@pytest.mark.parametrize("devices", [["NPU"], ["torch:npu"], ["NPU:0"], ["CPU", "NPU"]], ids=str)
def test_a_replica_on_ascend_gets_an_npu(devices):
    nodes = [{"CPU": 16.0, "NPU": 2.0}, {"CPU": 64.0, "GPU": 8.0}]
    assert share_out(nodes, 2, None, *devices) == {"num_cpus": 8, "num_gpus": 0, "resources": {"NPU": 1}}
    with pytest.raises(ConfigError, match="no room for 3 replicas of 1 cores and one NPU"):
        share_out(nodes, 3, None, *devices)


@pytest.mark.parametrize("device", ["NPU:1", "GPU.1", "TORCH:XPU:1"])
def test_replicas_cannot_name_their_card(device):
    with pytest.raises(ConfigError, match="a card of its own; leave the number out"):
        share_out([{"CPU": 4.0, "GPU": 2.0, "NPU": 2.0}], 2, None, device)
