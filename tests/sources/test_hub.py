"""The real hub client against a hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from relume.loading.model import find_model
from relume.sources.resolve import resolve
from relume.types.errors import ModelError

COMMIT = "a" * 40
REPOSITORIES = {
    "owner/plain": ["config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin", "onnx/model.onnx"],
    "owner/many": [
        *(f"m-{tag}.gguf" for tag in ("Q4_0", "Q4_0_4_4", "Q4_K_M", "f16", "bf16")),
        *("mmproj-f16.gguf", "Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"),
    ],
    "owner/one": ["m.gguf"],
    "owner/gated": ["config.json", "model.safetensors"],
    "owner/awq": ["config.json", "model.safetensors"],
    "owner/mamba": ["config.json", "tokenizer.json", "model.safetensors"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repository, _, file = self.path.removeprefix("/api/models").removeprefix("/").partition("/resolve/main/")
        if repository not in REPOSITORIES:
            return self.answer(404, {}, "RepoNotFound")
        if not file:
            siblings = [{"rfilename": name} for name in REPOSITORIES[repository]]
            return self.answer(200, {"id": repository, "sha": COMMIT, "siblings": siblings})
        if repository == "owner/gated":
            return self.answer(401, {}, "GatedRepo")
        if file in self.server.broken:
            return self.answer(400, {})
        if self.command == "GET":
            self.server.downloads.append(file)
        extra = {"quantization_config": {"quant_method": "awq"}} if repository == "owner/awq" else {}
        return self.answer(200, {"file": file, "model_type": "mamba" if "mamba" in repository else "llama", **extra})

    do_HEAD = do_GET

    def answer(self, status, content, error=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.downloads, server.broken = [], [], set()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/plain", ["config.json", "tokenizer.json", "model.safetensors"]),
        ("owner/many:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("owner/many:Q4_0", ["m-Q4_0.gguf"]),
        ("owner/many:F16", ["m-f16.gguf"]),
        ("owner/many:m-bf16.gguf", ["m-bf16.gguf"]),
        ("owner/many:Q8_0", ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
    ],
)
def test_only_what_is_needed_is_downloaded_and_only_once(hub, name, files):
    source = resolve(name)
    assert hub.downloads == [source.read_json(role)["file"] for role in source.files] == files
    hub.requests.clear()
    assert resolve(name) == source
    assert hub.requests == []


def test_a_tokenizer_needs_no_weights(hub):
    resolve("owner/plain", weights=False)
    assert hub.downloads == ["config.json", "tokenizer.json"]
    assert "weights.0" in resolve("owner/plain").files


def test_an_interrupted_download_goes_on(hub):
    hub.broken.add("model.safetensors")
    with pytest.raises(ModelError, match=r"downloading owner/plain failed \(HTTP 400\)"):
        resolve("owner/plain")
    hub.broken.clear()
    resolve("owner/plain")
    assert hub.downloads == ["config.json", "tokenizer.json", "model.safetensors"]


def test_what_is_downloaded_does_not_change_what_a_name_means(hub):
    resolve("owner/many:Q4_0")
    with pytest.raises(ModelError, match="several GGUF models"):
        resolve("owner/many")


def test_with_no_hub_to_ask(hub, monkeypatch):
    source = resolve("owner/one")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve("owner/one") == source
    with pytest.raises(ModelError, match=r"not a file or folder here.*HF_HUB_OFFLINE"):
        resolve("owner/plain")


def test_a_dropped_connection(hub, monkeypatch):
    monkeypatch.setattr(Hub, "do_GET", lambda _: None)
    with pytest.raises(ModelError, match="cannot be reached"):
        resolve("owner/plain")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/plian", "neither a file or folder here nor a model"),
        ("owner/a..b", "neither a file or folder here nor a model"),
        ("owner/gated", "is gated; accept its terms"),
        ("owner/awq", "quantised with 'AWQ'"),
        ("owner/mamba", "does not run the 'mamba' architecture"),
        ("owner/many:Q4_K", "no GGUF file for 'Q4_K'; choose one of .*Q4_K_M"),
        ("owner/plain:Q4_0", "has no GGUF models"),
    ],
)
def test_refusals_download_no_weights(hub, name, message):
    with pytest.raises(ModelError, match=message):
        find_model(name, progress=False)
    assert set(hub.downloads) <= {"config.json"}


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_shown_when_asked_for(hub, capsys, monkeypatch, progress):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    resolve("owner/one", progress)
    assert ("m.gguf" in capsys.readouterr().err) == progress


@pytest.mark.hub
def test_a_real_model():
    checkpoint = resolve("HuggingFaceTB/SmolLM2-135M-Instruct").open()
    assert checkpoint.tensors["model.embed_tokens.weight"].shape == (49152, 576)
