import pytest

from tests.support.responses import agent_server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server whose model says what a test wants."""
    with agent_server(tmp_path_factory.mktemp("responses")) as server:
        yield server
        server.until_idle()
