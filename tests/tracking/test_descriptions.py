"""What a run's page in MLflow opens on."""

import pytest

from runner.config.config import Config
from runner.store.folder import Folder
from runner.tracking.description import dataset_name
from runner.tracking.mirror import Mirrors
from tests.harness import mlflow_runs

NOTE = "mlflow.note.content"


class Recorded:
    """A stored run, and its record."""

    def __init__(self, project):
        self.folder, self.client = Folder(project.home / "digits/finished"), project.mlflow()
        self._mirrors = Mirrors()

    def sync(self, **changes):
        self.folder.update(**changes)
        assert self._mirrors.sync(self.folder) is None
        (self.run,) = mlflow_runs(self.client, id="finished")
        return self.run.data.tags

    def tag(self, key, value):
        self.client.set_tag(self.run.info.run_id, key, value)


@pytest.fixture
def record(tracked, old_home):
    record = Recorded(tracked)
    record.sync()
    return record


def test_it_has_the_scores_and_few_tags(record):
    result = record.folder.result()
    tags = record.sync(
        metrics=result.metrics | {"baseline/val/loss": 31_110.0},
        baseline={"name": "<b>a|b</b>", "unbeaten": ["test"]},
    )
    for text in (
        f"**val/loss {result.best.value:.4g}** (baseline 31,110)",
        f"at the best step, {result.best.step}",
        f"| test/accuracy &emsp; | {result.metrics['test/accuracy']:.4g} ",
        "baseline: &#60;b>a&#124;b&#60;/b>",
        "does not beat the baseline",
        "train.steps=",
        "trialrun predict digits/finished INPUT",
    ):
        assert text in tags[NOTE]
    shown = {key.removeprefix("trialrun.") for key in tags if not key.startswith("mlflow.")}
    assert shown == {"id", "uuid", "status", "reason", "exact", "score"}


def test_what_a_user_wrote_is_never_overwritten(record):
    record.tag(NOTE, f"Above.\n\n{record.run.data.tags[NOTE]}\n\nBelow.")
    note = record.sync(step=777)[NOTE]
    assert (note[:6], note[-6:], "step 777" in note) == ("Above.", "Below.", True)
    for theirs in (note.replace("Finished", "Good"), "Mine."):
        record.tag(NOTE, theirs)
        assert record.sync(step=888)[NOTE] == theirs

    first = record.run.info.run_id
    record.folder.journal.write_text("")  # So the run is replaced.
    assert record.sync()[NOTE] == "Mine."
    assert record.run.info.run_id != first
    record.tag(NOTE, "")
    assert "step 888" in record.sync()[NOTE]


def test_an_earlier_releases_tags_are_folded_and_its_cursor_is_read(record):
    record.tag("trialrun.host", "old")
    record.tag("trialrun.mine", "kept")
    record.tag("trialrun.sync", record.run.data.tags["mlflow.trialrun.sync"])
    record.client.delete_tag(first := record.run.info.run_id, "mlflow.trialrun.sync")
    tags = record.sync()
    assert {"trialrun.host", "trialrun.mine", "trialrun.sync"} & tags.keys() == {"trialrun.mine"}
    assert record.run.info.run_id == first


@pytest.mark.parametrize(
    ("path", "name"),
    [("/a/gems.csv", "gems.csv"), (["/a/1.csv", "/a/2.csv"], "1.csv and 1 more"), (None, "csv")],
)
def test_a_dataset_is_named_by_its_file(path, name):
    assert dataset_name(Config({"data": {"path": path}, "choices": {"data": "csv"}})) == name
