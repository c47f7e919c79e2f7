"""Whole runs with a learner or a teacher."""

import keras
import pytest
from keras import layers

from runner.config.overrides import parse_overrides
from tests.workloads import SHORT, SMALL_CONVNET


@pytest.fixture(scope="module")
def teacher(shared_project):
    return shared_project.train(
        *SMALL_CONVNET, "train.steps=100", "optimizer.lr=0.01", "id=teacher"
    )


@pytest.mark.slow
def test_a_learner_with_a_teacher_trains_alike_on_two_devices(shared_project, teacher):
    words = (
        *SHORT,
        *SMALL_CONVNET,
        "model.dropout=0",
        "learner=prune",
        "optimizer=sgd",
        "optimizer.lr=0.01",
    )
    taught = (*words, "train.init_from=teacher", "distill.teacher=teacher")
    single = shared_project.train(*taught)
    done = shared_project(
        *taught, "backend=mirrored", "tracking.mode=offline", "diagnostics.pictures=false"
    )
    mirrored = shared_project.run(done.id).result["metrics"]
    for metric in ("train/distill_loss", "val/loss", "model/nonzero"):
        assert mirrored[metric] == pytest.approx(single.result["metrics"][metric], rel=1e-3)
    assert mirrored["train/loss"] == pytest.approx(
        mirrored["train/data_loss"] + mirrored["train/distill_loss"]
    )
    assert mirrored["start/val/loss"] == pytest.approx(teacher.result["best"]["value"], rel=1e-5)
    assert (
        f"model/nonzero {mirrored['start/model/nonzero']:,.0f} → {mirrored['model/nonzero']:,.0f}"
        in done.err
    )


@pytest.mark.slow
def test_a_teacher_that_does_not_fit_is_refused_before_training(shared_project, teacher):
    keras.Sequential([keras.Input([8, 8, 1]), layers.Flatten(), layers.Dense(3)]).save(
        shared_project.path / "three.keras"
    )
    assert "outputs" in shared_project("distill.teacher=three.keras", "id=no", code=4).err
    other = ("experiment=cartpole", "distill.teacher=teacher", "id=no")
    assert "logits" in shared_project(*other, code=2).err
    assert not list(shared_project.home.glob("*/no"))


@pytest.mark.slow
def test_eight_bits_export_to_int8_with_their_score(shared_project, teacher):
    words = (
        "learner=quantize",
        "learner.activation_bits=8",
        "train.init_from=teacher",
        "train.steps=5",
    )
    run = shared_project.train(*SMALL_CONVNET, *words)
    assert run.result["best"]["value"] == pytest.approx(teacher.result["best"]["value"], rel=0.1)
    exported = shared_project("export", run.id, "--format", "litert_int8", "--json").json
    assert exported["after"] == pytest.approx(exported["before"], rel=0.03)
    assert exported["after"] != exported["before"]


@pytest.mark.slow
def test_a_start_that_would_mislead_is_named(shared_project, teacher):
    done = shared_project("learner=prune", "model=convnet", "train.init_from=teacher", code=4)
    assert "random weights" in done.err


@pytest.mark.slow
def test_the_search_draws_a_front_of_score_against_cost(shared_project, teacher):
    words = (
        "experiment=compress_front",
        "data=digits",
        "name=digits",
        *SMALL_CONVNET,
        "train.init_from=teacher",
    )
    more = ("train.steps=5", "sweep.trials=3", "learner.flops=interval(0.1,0.9)")
    sweep = shared_project.sweep(*words, *more)
    for trial, row in zip(sweep.trials, sweep.table, strict=True):
        metrics = trial.result["metrics"]
        assert metrics["model/flops"] <= float(row["learner.flops"]) * metrics["start/model/flops"]
    assert len({row["learner.shares.0"] for row in sweep.table}) == 3
    assert "Pareto" in (sweep.path / "report.html").read_text()


def test_a_run_that_is_stopped_before_its_target_has_no_model_and_no_test_score(project):
    project.write(
        "stop.py", "import trialrun\ndef hook(): return lambda report: trialrun.Stop('enough')"
    )
    run = project.train(*SHORT, "learner=prune", "hooks.stop._target_=stop.hook")
    assert (run.result["step"], run.result["best"]["step"]) == (6, None)
    assert "test/loss" not in run.result["metrics"]
    assert not (run.path / "model.keras").exists()


def test_a_sweep_can_go_with_and_without_a_teacher():
    (override,) = parse_overrides(["distill.teacher=null,007"], sweeping=True)
    assert list(override.value) == [None, "007"]
