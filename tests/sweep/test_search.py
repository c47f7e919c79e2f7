"""Random search, TPE and pruning."""

import math
import statistics

import pytest

from tests.harness import TINY

RATES = "optimizer.lr=tag(log,interval(1e-6,1e-1))"


@pytest.mark.slow
def test_tpe_homes_in_and_is_extended_without_a_repeat(project):
    sweep = project.sweep(*TINY, "sweep=tpe", "sweep.trials=8", "sweep.random_trials=8", RATES)
    assert (
        "space of a search cannot change"
        in project("resume", "swept", "optimizer.lr=1,2", code=2).err
    )
    project("resume", "swept", "sweep.trials=20")
    exponents = [math.log10(float(row["optimizer.lr"])) for row in sweep.table]
    assert len(set(exponents)) == 20
    assert all(-6 <= exponent <= -1 for exponent in exponents)
    assert statistics.median(exponents[12:]) > -2.5  # Random draws would centre on -3.5.


@pytest.mark.slow
def test_every_kind_of_dimension_and_a_pareto_front(project):
    space = (
        "optimizer=adam,momentum",
        "optimizer.momentum=range(0.1,0.95,0.2)",
        "optimizer.lr=interval(0.01,0.3)",
        "train.steps=int(interval(20,40))",
        "model.widths=[8],[8,8]",
    )
    sweep = project.sweep(
        "sweep=random",
        "sweep.trials=8",
        *space,
        "objective.metric=[val/accuracy,train/steps_per_second]",
    )
    for row in sweep.table[1:]:  # The first is the config as it stands.
        allowed = {""} if row["optimizer"] == "adam" else {"0.1", "0.3", "0.5", "0.7", "0.9"}
        assert row["optimizer.momentum"] in allowed
        assert 20 <= int(row["step"]) == int(row["train.steps"]) <= 40
    assert {row["optimizer"] for row in sweep.table} == {"adam", "momentum"}

    rows = project("show", "swept", "--json").json["leaderboard"]
    board = [row for row in rows if row["trials"] != [0]]  # That one lies outside the ranges.
    scores = [tuple(row["mean"].values()) for row in board]
    for row, ours in zip(board, scores, strict=True):
        is_beaten = any(
            other != ours and other[0] >= ours[0] and other[1] >= ours[1] for other in scores
        )
        assert row["pareto"] != is_beaten
    assert "Pareto front" in (sweep.path / "report.html").read_text()


@pytest.mark.slow
def test_a_small_space_is_tried_once_and_divergence_is_no_failure(project):
    sweep = project.sweep(*TINY, "sweep=tpe", "optimizer=sgd", "optimizer.lr=0.01,0.1,1e30")
    assert sorted(sweep.statuses) == ["diverged", "finished", "finished"]
    assert "tried every config" in sweep.done.err
    assert "was not finite" in (sweep.path / "report.html").read_text()


@pytest.mark.slow
def test_time_can_be_the_whole_budget(project):
    sweep = project.sweep(
        *TINY, "sweep=random", "sweep.trials=null", "sweep.max_minutes=0.25", RATES
    )
    assert sweep.state["status"] == "finished"
    assert sweep.statuses.count("finished") > 1


@pytest.mark.parametrize("rule", ["asha", "median"])
@pytest.mark.slow
def test_pruning_ends_the_hopeless_under_every_seed(project, rule):
    rates = "optimizer.lr=0.011,0.012,0.013,0.014,0.02,1e-6"
    words = ("model.widths=[16]", "train.epochs=8", rates, "seed=0,1", "sweep.workers=1")
    sweep = project.sweep(*words, f"sweep.prune={rule}")
    assert [(row["status"], row["step"]) for row in sweep.table[-2:]] == [
        ("pruned", "40"),
        ("pruned", "40" if rule == "asha" else "0"),
    ]
    assert sweep.state["winner"]["settings"] == {"optimizer.lr": 0.02}
    project("resume", "swept", "optimizer.lr=2e-6")
    assert (sweep.table[12]["status"], sweep.table[12]["step"]) == ("pruned", "40")


@pytest.mark.slow
def test_a_promoted_trial_has_the_bits_of_one_that_never_paused(project):
    words = ("model.widths=[16]", "train.epochs=3", "backend.threads=1", "backend.xla=false")
    sweep = project.sweep(*words, "optimizer.lr=0.01,1e-6", "sweep.workers=1", "sweep.prune=asha")
    assert sweep.statuses == ["finished", "pruned"]
    promoted, alone = sweep.trials[0], project.train(*words, "optimizer.lr=0.01")
    assert "resuming from step 40" in (promoted.path / "run.log").read_text()
    assert (promoted.digest, promoted.curve("val/loss")) == (alone.digest, alone.curve("val/loss"))
