"""Shares under a sigmoid are numbers, and a size that the model leaves free is free."""

import shutil

import keras
import numpy as np
import pandas as pd
import pytest

import trialrun
from runner.artifacts import exporting, loading
from runner.artifacts.references import InRun
from runner.serving.pyfunc import _load_pyfunc
from runner.store.folder import Folder

pytestmark = pytest.mark.slow

QUIET = "tracking.mode=offline train.steps=4 "
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


@pytest.mark.parametrize(("width", "from_logits"), [(1, False), (2, True)])
def test_shares_are_predicted_as_numbers(width, from_logits):
    x = RANDOM.normal(size=(200, 3)).astype("float32")
    shares = (0.45 / (1 + np.exp(-x[:, :width]))).squeeze()
    last = keras.layers.Dense(width, None if from_logits else "sigmoid")
    model = keras.Sequential([keras.Input((3,)), last])
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits), metrics=["mae"])
    result = trialrun.run(QUIET, model=model, data=((x, shares), (x, shares)))
    loaded = trialrun.load(result.id)
    found, expected = loaded.predict(x), keras.ops.sigmoid(model(x)) if from_logits else model(x)
    assert list(found) == (["prediction"] if width == 1 else ["prediction_0", "prediction_1"])
    assert found.to_numpy() == pytest.approx(expected.numpy(), abs=1e-6)
    assert loaded.classes == []
    assert [file.stem for file in result.folder.rglob("predicted_*")] == ["predicted_against_true"]
    split = "test" if "baseline/test/loss" in result.metrics else "val"
    mean = shares.mean(0)
    entropy = -np.mean(mean * np.log(mean) + (1 - mean) * np.log(1 - mean))
    assert result.metrics[f"baseline/{split}/loss"] == pytest.approx(entropy, rel=0.02)


def test_a_free_size_is_free_when_predicting_serving_and_exported(project):
    crops = RANDOM.random((128, 8, 8, 1), dtype="float32")
    model = keras.Sequential(
        [keras.Input((None, None, 1)), keras.layers.Conv2D(1, 3, padding="same")]
    )
    model.compile("adam", "mse")
    result = trialrun.run(QUIET + "diagnostics.pictures=false", model=model, data=(crops, crops))
    pictures = [RANDOM.random((*size, 1), dtype="float32") for size in ((16, 12), (5, 5))]

    def check(frame):
        for found, picture in zip(frame["prediction"], pictures, strict=True):
            assert np.array(found) == pytest.approx(model(picture[None])[0].numpy(), abs=1e-5)

    check(trialrun.load(result.id).predict(pictures))
    trained = loading.load(InRun(Folder(result.folder)))
    for format, name in {"saved_model": "saved", "litert": "m.tflite"}.items():
        exporting.export(trained, format, project.path / name)
        check(trialrun.load(name).predict(pictures))
    served = _load_pyfunc(shutil.copytree(result.folder, project.path / "served"))
    cells = [picture.tolist() for picture in pictures]
    check(served.predict(cells))
    check(served.predict(pd.DataFrame({"inputs": cells})))
    with pytest.raises(trialrun.DataError, match=r"shape \(None, None, 1\)"):
        trialrun.load(result.id).predict(np.ones((1, 4, 4, 3)))
