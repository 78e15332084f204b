import subprocess
import sys

import pytest

import relume
from relume.missing_names import FEATURE_OF


def test_every_public_name_is_there():
    assert set(relume.__all__) == {*relume._MODULE_OF, "get_version"}
    assert all(getattr(relume, name).__name__ == name for name in relume.__all__)
    assert relume.get_version() == relume.__version__


@pytest.mark.parametrize("module", ["relume", "relume.py_openvino_genai"])
def test_a_missing_feature_is_named(module):
    with pytest.raises(ImportError, match=r"WhisperPipeline is not supported.*speech recognition"):
        exec(f"from {module} import LLMPipeline, WhisperPipeline")
    with pytest.raises(AttributeError, match=r"CacheEvictionConfig is not supported.*cache eviction"):
        sys.modules[module].CacheEvictionConfig()
    with pytest.raises(ImportError, match="cannot import name 'Other'"):
        exec(f"from {module} import Other")
    assert not hasattr(sys.modules[module], "WhisperPipeline")


def test_no_name_that_exists_is_listed_as_missing():
    assert not FEATURE_OF.keys() & set(relume.__all__)


def imported_by(code):
    done = subprocess.run([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.decode().split())


def test_importing_loads_nothing_else():
    assert not {"numpy", "relume.types"} & imported_by("import relume")


def test_a_warm_raw_run_of_the_command_imports_nothing_that_it_does_not_use(tiny_llama_gguf):
    arguments = ["generate", str(tiny_llama_gguf), "Hello", "--raw", "--max-new-tokens", "1"]
    code = f"from relume.cli.main import main; assert main({arguments!r}) == 0"
    imported_by(code)
    assert not {"jinja2", "rich", "filelock", "huggingface_hub", "llguidance", "PIL"} & imported_by(code)
