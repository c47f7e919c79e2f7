import csv
from collections import deque

import keras
import numpy as np
import pytest

from runner.keras_fit.callback_state import CallbackState
from runner.keras_fit.schedule import to_schedule
from runner.store.archive import decode, encode
from tests.harness import ROOT

# Four epochs of six steps.
DATA = ("data=custom", "data.test_fraction=0", "train.batch_size=8", "train.epochs=4")
PLAIN = (*DATA, "data._target_=own.labelled", "model.widths=[4]", "optimizer.lr=0.05")
OWN_STEP = (*DATA, "data._target_=own.unlabelled", "model=custom", "model._target_=own.vae")


@pytest.fixture(autouse=True)
def _users_code(project):
    project.write("own.py", (ROOT / "tests/training/own_steps.py").read_text())
    project.write(
        "mine.py",
        """
        import random
        import keras
        import numpy as np

        class Counting(keras.callbacks.Callback):
            def on_train_begin(self, logs):
                self.epochs = []

            def on_epoch_end(self, epoch, logs):
                self.epochs.append(epoch)
                logs["val_epochs"] = len(self.epochs) / self.params["epochs"]

        class Jitter(keras.callbacks.Callback):
            def on_train_begin(self, logs):
                random.random()

            def on_epoch_end(self, epoch, logs):
                noise = np.random.normal(0, 0.1) + random.random() / 10
                self.model.weights[0].assign_add(0 * self.model.weights[0] + noise)

        def coin():
            return lambda report: report.metrics.update({"coin/side": np.random.rand()})

        class Impatient(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                self.model.stop_training = batch == 3 and "loss" in logs

        class Drawing(keras.callbacks.Callback):
            def __init__(self):
                super().__init__()
                self.dice = random.Random(0)

            def on_epoch_begin(self, epoch, logs):
                self.dice.random()

        def freezing():
            return keras.callbacks.LearningRateScheduler(lambda epoch, lr: 0.0 if epoch else lr)
        """,
    )


def hook(name, target, **arguments):
    settings = {"_target_": target if "." in target else f"keras.callbacks.{target}", **arguments}
    return [f"hooks.{name}.{key}={value}" for key, value in settings.items()]


@pytest.mark.parametrize("model", [PLAIN, pytest.param(OWN_STEP, marks=pytest.mark.slow)])
def test_callbacks_steer_a_run_and_survive_a_resume(project, model):
    def callbacks(file):
        return [
            *hook("slow", "ReduceLROnPlateau", patience=2, min_delta=10, factor=0.5),
            *hook("count", "mine.Counting"),
            *hook("log", "CSVLogger", filename=file),
        ]

    whole = project.train(*model, *callbacks("whole.csv"), "train.log_every=6")
    broken = project.train(
        *model, *callbacks("broken.csv"), "train.log_every=6", "train.stop_at=15"
    )
    project("resume", broken.id)
    assert (broken.digest, broken.result["exact"]) == (whole.digest, True)
    assert [rate for _, rate in broken.curve("train/lr")] == [0.05, 0.05, 0.05, 0.025]
    assert broken.curve("val/epochs") == [(6, 0.25), (12, 0.5), (18, 0.75), (24, 1)]
    text = (project.path / "broken.csv").read_text()
    assert text == (project.path / "whole.csv").read_text()
    for column, metric in {"loss": "train/loss", "val_loss": "val/loss"}.items():
        logged = [float(row[column]) for row in csv.DictReader(text.splitlines())]
        assert logged == pytest.approx([value for _, value in whole.curve(metric)])


@pytest.mark.slow
def test_restored_weights_are_the_runs_model(project):
    stopping = hook("stop", "EarlyStopping", mode="max", patience=1, restore_best_weights="true")
    saving = hook("save", "ModelCheckpoint", filepath="'epoch{epoch}.keras'")
    run = project.train(*PLAIN, *stopping, *saving)
    assert (run.result["status"], run.result["step"]) == ("stopped_early", 12)
    assert run.result["best"] == {"step": 6, "value": run.curve("val/loss")[0][1]}
    files = run.path / "model.keras", project.path / "epoch1.keras"
    np.testing.assert_equal(*(keras.saving.load_model(file).get_weights() for file in files))


@pytest.mark.slow
def test_a_schedulers_rate_reaches_the_step(project):
    run = project.train(*PLAIN, *hook("rate", "mine.freezing"))
    assert len({value for _, value in run.curve("val/loss")}) == 1


@pytest.mark.slow
def test_a_callback_can_watch_every_batch(project):
    done = project(*PLAIN, *hook("stop", "mine.Impatient"), "tracking.mode=offline")
    assert "hooks.stop needs every batch" in done.err
    assert project.run(done.id).result["step"] == 4


@pytest.mark.slow
def test_hooks_that_draw_from_the_global_generators_resume_exactly(project):
    words = (*PLAIN, *hook("jitter", "mine.Jitter"), *hook("coin", "mine.coin"))
    whole, broken = project.train(*words), project.train(*words, "train.stop_at=15")
    project("resume", broken.id)
    assert (broken.digest, broken.result["exact"]) == (whole.digest, True)
    assert broken.curve("coin/side") == whole.curve("coin/side")
    assert len({side for _, side in whole.curve("coin/side")}) == 4


@pytest.mark.slow
def test_state_that_no_checkpoint_holds_makes_a_resume_inexact(project):
    run = project.train(*PLAIN, *hook("draw", "mine.Drawing"), "train.stop_at=7")
    assert "hooks.draw has lost its dice" in " ".join(project("resume", run.id).err.split())
    assert run.result["exact"] is False


@pytest.mark.slow
def test_a_misspelt_monitor_is_refused(project):
    done = project(*PLAIN, *hook("stop", "EarlyStopping", monitor="val_acuracy"), code=2)
    assert "val_accuracy" in done.err


def test_only_changed_attributes_are_stored_and_they_keep_their_types():
    def made():
        callback = keras.callbacks.Callback()
        callback.held_out, callback.seen = np.zeros(1000), deque(maxlen=2)
        return callback, CallbackState(callback, keras.Model())

    (first, saving), (second, loading) = made(), made()
    first.seen.extend([np.float32(0.1), {1: (2, "three")}])
    state = decode(encode(saving.get()), "state")
    loading.set(state)
    assert list(state["changed"]) == ["seen"]
    assert repr(second.seen) == repr(first.seen)


class Tally:
    calls = 0

    def __call__(self):
        self.calls += 1


def test_a_callable_that_has_changed_is_reported_as_lost():
    class Own(keras.callbacks.Callback):
        pass

    callback = Own()
    callback.tally = Tally()
    state = CallbackState(callback, keras.Model())
    assert state.get()["lost"] == []
    callback.tally()
    assert state.get()["lost"] == ["tally (a Tally)"]


def test_a_keras_schedule_gives_the_rate_itself():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 2000, 0.5)
    new = to_schedule(schedule, lr=0.001, is_lr_given=False)
    assert [0.001 * new(step) for step in (0, 2000)] == pytest.approx([0.01, 0.005])
