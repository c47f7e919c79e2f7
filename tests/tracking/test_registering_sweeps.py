import pytest

from runner.core.status import Status
from runner.store.folder import SweepFolder
from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.mirror import Mirror
from tests.harness import TINY


@pytest.mark.slow
def test_only_a_finished_sweep_registers_its_best_trial(tracked):
    words = ("optimizer.lr=1e-7,1e-2", "sweep.workers=1", "diagnostics.pictures=false")
    sweep = SweepFolder(tracked.sweep(*TINY, *words, "tracking.register=prod").path)
    mirror = Mirror(Address.from_home(Home(tracked.home)))
    for status in (Status.INTERRUPTED, Status.PAUSED, Status.FAILED):
        sweep.update(status=status)
        mirror.sync(sweep)
        assert not mirror.client.search_model_versions()
    sweep.update(status=Status.FINISHED)
    mirror.sync(sweep)
    (version,) = mirror.client.search_model_versions()
    assert mirror.client.get_run(version.run_id).data.tags["trialrun.id"] == "swept/1"
