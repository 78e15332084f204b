import pytest

from tests.support.tiny_models import tiny_model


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
