import pytest

from tests.server.apis.anthropic.support import acting


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with acting(tmp_path_factory.mktemp("anthropic")) as running:
        yield running
