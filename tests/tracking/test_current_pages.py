"""What MLflow's pages say is true now."""

import json
import os
import time

import pytest

from runner.config.config import Config
from runner.config.objective import Objective
from runner.store.folder import Folder, SweepFolder
from runner.store.outgoing import unsent_inputs
from runner.tracking.address import Address
from runner.tracking.description import digest_data_files
from runner.tracking.mirror import Mirror
from runner.tracking.notes import _escape
from runner.tracking.views import experiment_view
from runner.utils.plots import use_log_scale


@pytest.fixture
def mirror(tracked, old_home):
    return Mirror(Address(f"sqlite:///{tracked.home}/mlflow.db", tracked.home))


def record(mirror, folder):
    mirror.record(folder)
    return mirror.find(folder)


def test_a_killed_sweep_has_no_running_trials(mirror):
    sweep = SweepFolder(mirror.address.home / "digits/swept")
    for folder in (sweep.trial(0), sweep.trial(1)):
        folder.update(status="running")
    sweep.update(status="running", counts={"running": 2})
    assert "Trials: 2 interrupted." in record(mirror, sweep).tags["mlflow.note.content"]


def test_a_sweep_links_to_the_explanation_of_its_winner(mirror):
    sweep = SweepFolder(mirror.address.home / "digits/swept")
    sweep.update(status="finished", winner={"trial": 1, "settings": {}})
    assert "Explanation" not in record(mirror, sweep).tags["mlflow.note.content"]
    winner = sweep.trial(1)
    (winner.path / "explanation.json").write_text("{}")
    link = f"{mirror.find(winner).id}/artifacts/explanation.json"
    assert link in record(mirror, sweep).tags["mlflow.note.content"]


def test_a_duration_leaves_out_a_pause(mirror):
    folder = Folder(mirror.address.home / "digits/paused")
    before = folder.result()
    folder.begin()
    folder.update(status="finished")
    seconds = record(mirror, folder).ended / 1000 - before.created
    assert seconds == pytest.approx(before.updated - before.created, abs=60)
    assert time.time() - before.updated > 600


def test_with_two_objectives_each_run_shows_its_own_score(mirror):
    folders = [Folder(mirror.address.home / "digits" / id) for id in ("finished", "paused")]
    folders[1].update(objective=Objective("val/accuracy", "max"))
    members = [(record(mirror, folder), folder.result()) for folder in folders]
    experiment_view(mirror.client, experiment := members[0][0].experiment, members)
    view = mirror.client.get_experiment(experiment).tags["mlflow.sharedViewState.trialrun"]
    columns = json.loads(json.loads(view)["state"])["selectedColumns"]
    assert columns[0] == "tags.`trialrun.score`"
    score, metric = members[0][0].tags["trialrun.score"].split()  # A narrow column cuts the name.
    assert (float(score), metric) == (pytest.approx(members[0][1].best.value, 1e-3), "val/loss")
    assert {"metrics.`best/val/loss`", "metrics.`best/val/accuracy`"} <= set(columns)


def test_metrics_that_may_have_been_sent_are_not_sent_again(mirror, monkeypatch):
    """A file store would keep them twice."""
    folder, sent = Folder(mirror.address.home / "digits/paused"), []
    run = record(mirror, folder)
    cursor = json.loads(run.tags["mlflow.trialrun.sync"]) | {"sent": 0}
    mirror.client.set_tag(run.id, "mlflow.trialrun.sync", json.dumps(cursor))
    with folder.journal.open("a") as journal:
        journal.write('{"step": 999, "time": 9, "metrics": {"val/loss": 1}}\n')
    monkeypatch.setattr(mirror.runs, "add_values", lambda run, metrics, _: sent.extend(metrics))
    mirror.record(folder)
    assert [metric.step for metric in sent] == [999]


def test_a_file_has_one_digest_however_it_is_split(tmp_path):
    (file := tmp_path / "a.csv").write_text("x\n1\n")

    def digest(began, **more):
        return digest_data_files(Config({"data": {"path": str(file), **more}}), began)

    now = os.path.getctime(file)
    assert digest(now, val_fraction=0) == digest(now + 1, val_fraction=0.2) is not None
    assert digest(now - 1) is None


def test_a_file_that_the_code_logged_is_not_called_unsent(old_home):
    folder = Folder(old_home.home / "digits/finished")
    for name in ("code/people.csv", "code/vocab.txt", "logged/words/vocab.txt"):
        old_home.write(str(folder.path / name), "a")
    assert unsent_inputs(folder) == ["people.csv"]


def test_underscores_are_not_emphasis():
    assert _escape("__name__ val_loss") == "&#95;&#95;name&#95;&#95; val_loss"


@pytest.mark.parametrize("limits", [(0.11, 2.3), (0.31, 6.3), (1e-9, 10)])
def test_a_log_axis_has_several_labels(limits):
    from matplotlib.figure import Figure

    axes = Figure((3, 2)).subplots()
    use_log_scale(axes, "y")
    axes.set_ylim(limits)
    assert 2 <= sum(limits[0] <= tick <= limits[1] for tick in axes.get_yticks()) <= 7
