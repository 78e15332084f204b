import pytest

from tests.support.server import serving


@pytest.fixture(scope="session")
def server(tiny_llama):
    with serving(tiny_llama, "--max-context", "512", "--max-batched-tokens", "64", api_key="sesame") as running:
        yield running
        running.until_idle()
        assert "Traceback" not in running.log.read_text()
        assert "warning" not in running.log.read_text()
