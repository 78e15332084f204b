import errno

from relume.sources.hub_errors import explain
from relume.sources.hub_name import parse_hub_name


def test_a_download_onto_a_full_disk_names_the_file_and_its_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    error = explain(parse_hub_name("owner/name"), OSError(errno.ENOSPC, "No space left on device"), "model.gguf")
    assert f"model.gguf of owner/name cannot be written to {tmp_path}: No space left" in str(error)
