"""Each recipe of the gallery, by its README's command. `pytest -rP` shows the compared losses."""

import io
import json
import shutil
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.examples import under_fit
from tests.harness import ROOT
from tests.test_docs import commands_in

GALLERY = ROOT / "examples/gallery"
WITH_RANDOM_DRAWS = {"convnet", "vae", "gan"}
FIT_ARGUMENTS = {"class_weights": {"class_weight": {0: 1.0, 1: 9.0}}}
# Two would be too few for the towers to learn anything, or for the callbacks to act.
EPOCHS = {"two_tower": 8, "callbacks": 12}
SEEDS = 8
# A 99.9% prediction interval for one more seed, in standard deviations of so small a sample.
SPREAD = stats.t.ppf(0.9995, SEEDS - 1) * np.sqrt(1 + 1 / SEEDS)
KEEPS_FIRST_WEIGHTS = """
    import keras
    import numpy as np

    class Keep(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            np.savez("first.npz", *self.model.get_weights())
"""


def module_of(words):
    return dict(word.split("=", 1) for word in words)["model._target_"].removesuffix(".model")


COMMANDS = {
    module_of(words) + ("_fine_tuned" if "model.fine_tune=true" in words else ""): words
    for words in commands_in(GALLERY / "README.md")
    if "-m" not in words
}


def test_each_recipe_has_a_command_and_knows_nothing_of_trialrun():
    files = list(GALLERY.glob("*.py"))
    assert {file.stem for file in files} == set(map(module_of, COMMANDS.values()))
    assert not [file for file in files if "trialrun" in file.read_text()]


@pytest.fixture
def gallery(project, monkeypatch):
    shutil.copytree(GALLERY, project.path, dirs_exist_ok=True)
    project.write("first.py", KEEPS_FIRST_WEIGHTS)
    monkeypatch.chdir(project.path)
    monkeypatch.syspath_prepend(project.path)
    yield project
    for file in project.path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def changed(words, *changes):
    return list({word.partition("=")[0]: word for word in (*words, *changes)}.values())


def losses_by_epoch(run):
    """Under the names that Keras gives them."""
    names = {f"train/{name}": name for name in ("loss", "d_loss", "g_loss")}
    names["val/loss"] = "val_loss"
    return {names[key]: [y for _, y in curve] for key, curve in run.curves.items() if key in names}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_recipe_trains_as_under_fit_resumes_exactly_and_can_be_used(gallery, name):
    splits = under_fit.splits_of(module_of(COMMANDS[name]))
    steps, epochs = under_fit.epoch_length(splits["train"]), EPOCHS.get(name, 2)
    words = changed(COMMANDS[name], f"train.epochs={epochs}", f"train.log_every={steps}")
    if name == "transfer_fine_tuned":
        gallery.train(*changed(COMMANDS["transfer"], "train.epochs=1"))

    whole = gallery.train(*changed(words, "id=whole", "hooks.first._target_=first.Keep"))
    assert whole.step == epochs * steps or name == "callbacks"
    first_weights = list(np.load("first.npz").values())

    stop = whole.step - steps // 2
    parts = gallery.train(*changed(words, "id=parts", f"train.stop_at={stop}"))
    assert (parts.result["status"], parts.result["step"]) == ("paused", stop)
    assert "inexact" not in gallery("resume", "parts").err
    assert parts.digest == whole.digest

    replay = under_fit.Replay(whole, first_weights, splits)
    ours = losses_by_epoch(whole)
    assert ours
    if name in WITH_RANDOM_DRAWS:
        models = [replay.fit(seed) for seed in range(SEEDS)]
        for loss, values in ours.items():
            theirs = np.array([model.history.history[loss][-1] for model in models])
            print(f"{name} {loss}: {values[-1]:.4f}, fit {theirs.min():.4f} to {theirs.max():.4f}")
            assert abs(values[-1] - theirs.mean()) < SPREAD * theirs.std(ddof=1)
        model = models[0]
    else:
        model = replay.fit(**FIT_ARGUMENTS.get(name, {}))
        for loss, values in ours.items():
            theirs = model.history.history[loss]
            worst = np.abs(np.divide(values, theirs) - 1).max()
            print(f"{name} {loss}: {values[-1]:.6f}, fit {theirs[-1]:.6f}, apart by {worst:.0e}")
            assert values == pytest.approx(theirs, rel=1e-4)

    if name == "gan":  # It has neither a test_step nor a call.
        return
    scores = gallery("evaluate", "parts@last", "--split", "val", "--json").json["metrics"]
    assert scores["val/loss"] == pytest.approx(ours["val_loss"][-1], rel=1e-5)
    inputs = under_fit.first_inputs(splits["val"])
    under_fit.save_inputs("new.npz", inputs)
    predicted = pd.read_csv(io.StringIO(gallery("predict", "parts@last", "new.npz").out))
    outputs = model.predict_on_batch(inputs)
    assert len(predicted) == len(keras.tree.flatten(outputs)[0])
    assert predicted.notna().all(axis=None)
    if name not in WITH_RANDOM_DRAWS:
        assert_same_predictions(predicted, outputs)


def assert_same_predictions(predicted, outputs):
    """Each output is written as its classes, or else as its values, in columns or in lists."""
    for name, values in outputs.items() if isinstance(outputs, dict) else [(None, outputs)]:
        columns = predicted.filter(regex=f"^{name}(_[0-9]+)?$" if name else "^(prediction|output)")
        cells = columns.map(lambda cell: json.loads(cell) if isinstance(cell, str) else cell)
        found = np.array(cells.to_numpy().tolist())
        if found.dtype.kind == "f":
            np.testing.assert_allclose(found.ravel(), values.ravel(), rtol=1e-3, atol=1e-3)
        elif values.shape[-1] == 1:
            is_probability = values.min() >= 0 and values.max() <= 1
            np.testing.assert_array_equal(found, values > (0.5 if is_probability else 0))
        else:  # Rounding may break a tie either way.
            chosen = np.take_along_axis(values, found.reshape(*values.shape[:-1], 1), -1)
            np.testing.assert_allclose(chosen[..., 0], values.max(-1), atol=1e-2)
