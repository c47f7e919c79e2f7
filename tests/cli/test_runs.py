"""Filtering and sorting the list of runs, and telling the best weights' scores from the last."""

import time
from contextlib import contextmanager

import pytest

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.core.status import Status, Stop
from runner.store.folder import Folder, SweepFolder
from runner.store.journal import Journal
from runner.store.provenance import observe_provenance
from runner.store.result import Winner

DAY = 86_400


@contextmanager
def new_folder(home, id, *words):
    config = single_run(Composer(), [f"home={home}", f"id={id}", *words])
    path = home / config.tree["name"] / id
    with Folder.create(path, config, words, observe_provenance()) as folder:
        yield folder


@pytest.fixture(scope="module")
def listed(shared_project):
    """Three runs whose accuracy at the best step is in another order than at the last."""
    runs = {
        "old": (["optimizer.lr=0.01", "tracking.tags.round=1"], 0.7, 0.9, 10),
        "mid": (["optimizer.lr=0.01", "model.widths=[8]"], 0.8, 0.5, 2),
        "new": (["optimizer=sgd", "name=other"], 0.6, 0.6, 0),
    }
    for id, (words, best, last, age) in runs.items():
        with new_folder(shared_project.home, id, *words) as folder:
            journal = Journal(folder.journal, 0)
            journal.append(1, {"val/loss": 31_110 * best, "val/accuracy": best})
            journal.append(10, {"val/loss": 40_000, "val/accuracy": last, "test/accuracy": -best})
            folder.end(
                Stop("", Status.FINISHED),
                step=10,
                metrics=journal.latest,
                best={"step": 1, "value": 31_110 * best},
                created=time.time() - age * DAY,
            )
    folder.write_config(folder.config().with_values({"train.epochs": 50}))  # As a resume does.
    return shared_project


@pytest.mark.parametrize(
    ("words", "ids"),
    [
        ("--name dig*", "old mid"),
        ("--since 3d", "mid new"),
        ("--since 2001-02-03 --limit 1", "new"),
        ("--where optimizer.lr=1e-2 optimizer=adam model.widths=[8]", "mid"),
        ("--where optimizer=sgd,rmsprop --where status=finished", "new"),
        ("--where train.epochs=30", "old mid"),
        ("--where tracking.tags.round=1", "old"),
        ("--where seed=5", ""),
        ("--sort val/loss", "new old mid"),
        ("--sort val/accuracy --limit 2", "mid old"),
        ("--sort test/accuracy", "new old mid"),
    ],
)
def test_filters_and_orders(listed, words, ids):
    assert [each["id"] for each in listed("runs", "--json", *words.split()).json] == ids.split()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--where optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("--where seed=range(3)", "KEY=A,B"),
        ("--sort val/acuracy", "Did you mean val/accuracy?"),
        ("--since someday", "such as 2026-03-01"),
        ("--limit 0", "1 or more"),
    ],
)
def test_mistakes_are_named(listed, words, message):
    assert message in listed("runs", *words.split(), code=2).err


def test_a_sweep_has_the_settings_that_only_its_best_trial_records(project):
    def created(kind, path, *words):
        config = single_run(Composer(), [f"home={project.home}", "model=custom", *words])
        return kind.create(path, config, words, observe_provenance())

    target = "model._target_=nets.mine"
    with (
        created(SweepFolder, project.home / "digits" / "search", target) as sweep,
        created(Folder, sweep.trial(0).path, target, "model.width=8"),
    ):
        sweep.end(Stop("", Status.FINISHED), winner=Winner(trial=0, settings={}))
    found = project("runs", "--json", "--where", "model.width=8").json
    assert [each["id"] for each in found] == ["search"]


def test_the_sorted_metric_gets_a_column(listed):
    heading, first, *_ = listed("runs", "--sort", "val/accuracy").out.splitlines()
    assert first[heading.index("val/accuracy") :].split()[0] == "0.8"


def test_show_tells_the_best_weights_from_the_last(listed):
    shown = " ".join(listed("show", "mid").out.split())
    assert (
        "score best weights (step 1) last weights (step 10) val/loss 24,888 40,000 "
        "val/accuracy 0.8 0.5 test/accuracy -0.8 -"
    ) in shown
    assert listed("show", "mid", "--json").json["scores"]["val/accuracy"] == 0.8
