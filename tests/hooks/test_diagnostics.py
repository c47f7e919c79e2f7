"""Update ratios, histograms, loss averages, plots and TensorBoard."""

import json
import signal
from collections import Counter

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from runner.core.task import Prediction
from runner.tasks.classification_plots import pictures
from tests.conftest import unused_port
from tests.harness import TINY, mlflow_runs

SWITCHES = (
    "update_ratios",
    "gradient_norms",
    "histograms",
    "loss_averages",
    "throughput",
    "pictures",
    "tensorboard",
)
NOISY = (
    "model=convnet",
    "model.filters=[4]",
    "model.widths=[16]",
    "model.batch_norm=true",
    "train.steps=60",
    "train.log_every=10",
)


def switched(value):
    return [f"diagnostics.{name}={value}" for name in SWITCHES]


@pytest.fixture(scope="module")
def watched(shared_project):
    """A run with everything on, that had to replay some steps."""
    words = (*NOISY, *switched("true"), "diagnostics.every=7", "diagnostics.profile=[3,5]")
    run = shared_project.train(*words, "checkpoint.every=25", "train.stop_at=45")
    (run.path / "checkpoints/step-00000045.npz").unlink()
    shared_project("resume", run.id, "train.stop_at=null")
    return run


def events(run, series):
    files = (run.path / "tensorboard" / series).glob("events.out.tfevents.*")
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


@pytest.mark.slow
def test_diagnostics_change_no_bit(watched, project):
    plain = project.train(*NOISY, *switched("false"))
    assert (plain.digest, plain.curve("train/loss")) == (
        watched.digest,
        watched.curve("train/loss"),
    )
    assert not [
        name for name in plain.curves if "ratio" in name or "norm" in name or "average" in name
    ]


@pytest.mark.slow
def test_diagnostics_change_no_bit_under_xla(project):
    on, off = (
        project.train(*TINY, "backend.xla=true", *switched(value)[:5])
        for value in ("true", "false")
    )
    assert on.digest == off.digest


def test_with_plain_sgd_the_ratio_is_rate_times_gradient_over_weight(project):
    words = ("optimizer=sgd", "optimizer.lr=0.3", "checkpoint.every=1", "checkpoint.keep=99")
    run = project.train("model.widths=[16]", "train.steps=30", *words)
    assert [step for step, _ in run.curve("gradient_norm/global")] == [1, *range(3, 31, 3)]
    at = {name: dict(curve) for name, curve in run.curves.items()}
    with np.load(run.path / "checkpoints/step-00000011.npz") as saved:
        engine = json.loads(saved["state.json"])["state"]["trainer"]["engine"]
        weights = {
            name: saved[each["$array"]]
            for name, each in zip(engine["names"], engine["weights"], strict=True)
        }
    assert len(weights) == 4
    for name, values in weights.items():
        expected = 0.3 * at[f"gradient_norm/{name}"][12] / np.linalg.norm(values)
        assert at[f"update_ratio/{name}"][12] == pytest.approx(expected, rel=1e-4)
    whole = np.linalg.norm([at[f"gradient_norm/{name}"][12] for name in weights])
    assert at["gradient_norm/global"][12] == pytest.approx(whole, rel=1e-5)
    # The biases start at zero, so their first step has no ratio.
    assert (1 in at["update_ratio/dense/kernel"], 1 in at["update_ratio/dense/bias"]) == (
        True,
        False,
    )


def test_loss_averages_are_corrected_for_their_start(project):
    run = project.train("model.widths=[]", "train.steps=3", "train.log_every=1", "train.l2=0.1")
    for term in ("loss", "data_loss", "reg_loss"):
        a, b, c = (value for _, value in run.curve(f"train/{term}"))
        expected = [a, (0.09 * a + 0.1 * b) / 0.19, (0.081 * a + 0.09 * b + 0.1 * c) / 0.271]
        assert [value for _, value in run.curve(f"train/{term}_average")] == pytest.approx(expected)


@pytest.mark.slow
def test_slow_input_gets_a_hint(project):
    project.write(
        "slow.py",
        """
        import dataclasses, time
        from runner.core.source import Context
        from runner.data.digits import digits

        def source(**settings):
            quick = digits(Context(), **settings)
            fetch = lambda rows: time.sleep(0.1) or quick.fetch(rows)
            return dataclasses.replace(quick, fetch=fetch)
        """,
    )
    words = (
        "data._target_=slow.source",
        "train.steps=40",
        "train.log_every=1",
        "train.eval_every=99",
    )
    run = project.train("model.widths=[]", *words)
    metrics = run.result["metrics"]
    assert metrics["train/examples_per_second"] == pytest.approx(
        64 * metrics["train/steps_per_second"]
    )
    assert 0.4 < max(value for _, value in run.curve("train/input_wait")) < 1
    assert (run.path / "run.log").read_text().count("waiting for input") == 1


@pytest.mark.slow
def test_histograms_are_of_the_weights(project):
    run = project.train(*TINY, "diagnostics.histograms=true", "data.val_fraction=0")
    low, high, counts = json.loads((run.path / "histograms/00000060.json").read_text())["tensors"][
        "weights/dense/kernel"
    ]
    kernel = keras.models.load_model(run.path / "model.keras").get_weights()[0]
    assert (low, high) == (kernel.min(), kernel.max())
    assert counts == pytest.approx(np.histogram(kernel, 64)[0], abs=1)
    assert (run.path / "pictures/distributions_01.png").exists()


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_a_resume(watched):
    train, validation = (events(watched, series) for series in ("train", "validation"))
    for series, metric in ((train, "train/loss"), (validation, "val/loss")):
        found = [
            (event.step, value.simple_value)
            for event in series
            for value in event.summary.value
            if value.tag == "loss"
        ]
        assert np.array(found) == pytest.approx(np.array(watched.curve(metric)))
    written = Counter((value.tag, event.step) for event in train for value in event.summary.value)
    assert set(written.values()) == {1}
    assert [step for tag, step in written if tag == "gradients/logits/kernel"] == [
        1,
        *range(7, 61, 7),
    ]
    assert {("config", 0), ("examples", 0), ("confusion_matrix", 60)} <= set(written)
    assert any(b"Conv2D" in event.graph_def for event in train)


@pytest.mark.slow
def test_the_profile_is_written(watched):
    (profile,) = watched.path.glob("tensorboard/train/plugins/profile/*/*.xplane.pb")
    assert b"Conv2D" in profile.read_bytes()


@pytest.mark.slow
def test_mlflow_gets_the_plots(watched, shared_project):
    shared_project("sync")
    client = shared_project.mlflow()
    (run,) = mlflow_runs(client)
    names = (
        "confusion_matrix",
        "curves",
        "distributions_01",
        "distributions_02",
        "updates",
    )
    assert sorted(each.path for each in client.list_artifacts(run.info.run_id, "pictures")) == [
        f"pictures/{name}.png" for name in names
    ]


@pytest.mark.slow
def test_ui_opens_tensorboard(watched, shared_project, page):
    running = shared_project.start("ui", "--tensorboard", "--port", unused_port())
    page.goto(running.until(lambda: running.read("out").strip()) + "/#histograms")
    page.locator("vz-histogram-timeseries path.outline").first.wait_for(state="attached")
    assert running.signal(signal.SIGINT).code == 0


def test_a_classifiers_plots_show_its_counts_and_its_worst_mistake_first():
    batch = {
        "inputs": np.zeros((4, 5)),
        "targets": np.array([0, 0, 1, 1]),
        "index": np.arange(10, 14),
    }
    outputs = np.array([[0.9, 0.1], [0.4, 0.6], [0.8, 0.2], [0.7, 0.3]])
    losses = -np.log(outputs[np.arange(4), batch["targets"]])
    figures = pictures([Prediction(batch, outputs, losses)], ["cat", "dog"])
    counts = {
        text.get_position(): text.get_text() for text in figures["confusion_matrix"].axes[0].texts
    }
    assert counts == {(0, 0): "1", (1, 0): "1", (0, 1): "2"}
    assert [axes.get_title() for axes in figures["worst_mistakes"].axes[:3]] == [
        "#12: dog\ntaken for cat (80%)",
        "#13: dog\ntaken for cat (70%)",
        "#11: cat\ntaken for dog (60%)",
    ]


@pytest.mark.slow
def test_diagnostics_are_off_in_a_sweep_unless_asked_for(project):
    sweep = project.sweep(*TINY, "diagnostics.update_ratios=auto,true")
    sections = [
        {name.partition("/")[0] for name in trial.curves} - {"test"} for trial in sweep.trials
    ]
    assert (
        sections[0]
        == {"train", "val", "best", "baseline", "system", "model"}
        == sections[1] - {"update_ratio"}
        != sections[1]
    )
    assert not list(sweep.path.rglob("*.png"))
