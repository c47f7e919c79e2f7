import pytest

from tests.harness import TINY

LOCAL = (*TINY, "tracking.mode=offline", "backend=multi_worker", "backend.local_workers=2")


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("-m", "seed=0,1")], ids=["a run", "a sweep"])
def test_local_workers_start_only_on_a_trusted_network(isolated, more):
    done = isolated(*more, *LOCAL, code=2)
    assert "backend.trusted_network=true" in done.err
    assert "Waiting for the other workers" not in done.err
    assert not list(isolated.home.glob("*/*/config.yaml"))
