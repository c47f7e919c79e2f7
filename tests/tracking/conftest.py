import pytest

from tests.drill.machines import servers


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """A tracking server that keeps its artifacts in S3, with the environment as `env`."""
    with servers(tmp_path_factory.mktemp("team")) as (server, env):
        server.env = env
        yield server
