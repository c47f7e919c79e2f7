"""A sweep acts on the code for why a trial ended, whatever the words are."""

import shutil
from pathlib import Path

import pytest

from runner.errors import DataError, ReasonCode
from runner.run.failures import recording_failure
from runner.store.folder import SweepFolder
from runner.sweep.trial_table import read_trial_table

STORED = Path(__file__).parents[1] / "fixtures/release-5/project/runs/search/paused"


@pytest.fixture
def sweep(tmp_path):
    return SweepFolder(shutil.copytree(STORED, tmp_path / "search" / "paused"))


def waiting(sweep):
    return [trial.number for trial in read_trial_table(sweep).trials if trial.is_waiting]


def test_a_stored_trial_waits_at_its_rung_until_it_begins_again(sweep):
    assert waiting(sweep) == [0, 3, 4]
    sweep.trial(0).update(reason="in other words")
    sweep.trial(3).begin()
    assert waiting(sweep) == [0, 4]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (DataError("other rows", reason_code=ReasonCode.DATA_CHANGED), ReasonCode.DATA_CHANGED),
        (OSError(28, "No space left on device"), ReasonCode.DISK_FULL),
        (DataError("The data has changed"), None),
    ],
)
def test_a_failure_is_stored_with_its_code(sweep, error, code):
    with pytest.raises(Exception, match=r"rows|disk|data"), recording_failure(sweep.trial(0)):
        raise error
    assert sweep.trial(0).result().reason_code is code
