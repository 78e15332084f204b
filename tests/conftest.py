import os
import signal

import pytest

from tests.support.accelerators import DEVICE, ON_CUDA
from tests.support.tiny_models import tiny_model

# A shell ignores Ctrl-C in a background job, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not ON_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which PyTorch may bring about in any test


@pytest.fixture(autouse=True, scope="session")
def device_under_test():
    """With RELUME_TEST_DEVICE, a model that a test loads on the default device goes there."""
    from relume.backends.devices import open_backend
    from relume.engine.cache.sizing import GIB, Memory

    def modest(free, of_device=Memory.of_device):
        """Tests keep many pipelines open at once, and each would take most of what is left of the card."""
        return of_device(min(free, GIB))

    def redirected(device, *settings):
        return open_backend(DEVICE if device == "CPU" else device, *settings)

    with pytest.MonkeyPatch.context() as patch:
        if DEVICE != "CPU":
            patch.setattr(Memory, "of_device", modest)
            patch.setattr("relume.loading.options.open_backend", redirected)
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A Hugging Face folder, shared by all tests: copy it before changing it."""
    return tiny_model("llama").save(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def tiny_llama_gguf(tmp_path_factory):
    """The same model as an F32 GGUF file."""
    return tiny_model("llama").save_gguf(tmp_path_factory.mktemp("models") / "tiny-llama.gguf")


@pytest.fixture(autouse=True)
def private_cache_dir(tmp_path_factory, monkeypatch):
    """Keep the command line's model cache out of the user's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RELUME_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback, and an empty cache of it."""
    from tests.support.hub import serving

    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "hub", monkeypatch) as server:
        yield server
