"""A run keeps the examples that it held out, whatever would be drawn today."""

import numpy as np
import pytest

from runner.core.source import Context
from runner.datasets.splits import split_rows
from runner.errors import DataError
from runner.store.folder import HELD_OUT, Folder
from tests.harness import TINY


def test_stored_codes_replace_the_draw_unless_the_number_of_rows_has_changed():
    context = Context(split_codes=np.array([2, 0, 0, 1, 0], np.uint8))
    rows = split_rows(context, {"train": 5}, {"split_seed": 3})
    assert {split: list(part) for split, part in rows.items()} == {
        "train": [1, 2, 4],
        "val": [3],
        "test": [0],
    }
    assert len(split_rows(context, {"train": 20}, {})["test"]) == 3


def test_a_run_is_scored_and_resumed_on_the_examples_that_it_stored(project):
    run = project.train(*TINY, "train.stop_at=2")
    folder = Folder(run.path)
    codes = folder.split_codes().copy()
    assert list(np.bincount(codes)) == [1257, 270, 270]

    codes[np.flatnonzero(codes == 2)[:70]] = 1  # As another splitter might have drawn them.
    folder.write_split_codes(codes)
    assert project("evaluate", run.id, "--split", "test", "--json").json["examples"] == 200
    assert "1,257 train, 340 val, 200 test" in project("resume", run.id).err

    (run.path / HELD_OUT).write_bytes(b"\x1f\x8b")
    with pytest.raises(DataError, match="is damaged"):
        folder.split_codes()


@pytest.mark.slow
def test_an_ensemble_and_its_archive_keep_the_examples_that_the_trials_held_out(project):
    sweep = project.sweep(*TINY, "seed=0,1", "sweep.workers=1")
    for trial in (Folder(one.path) for one in sweep.trials):
        codes = trial.split_codes().copy()
        codes[np.flatnonzero(codes == 2)[:70]] = 1
        trial.write_split_codes(codes)
    project("ensemble", "swept", "id=mean")
    project("export", "mean", "--format", "archive", "--output", "mean.tar.gz")
    for ref in ("mean", "mean.tar.gz"):
        assert project("evaluate", ref, "--split", "test", "--json").json["examples"] == 200
