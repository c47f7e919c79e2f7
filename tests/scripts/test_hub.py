"""KerasHub's tasks, and the older Keras that they need. Both are in a folder of their own."""

import base64
import io
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.harness import ROOT
from tests.served import serving

QUIET = ("diagnostics.pictures=false",)
TEXT = """
import keras
import keras_hub
import numpy as np

asks = ["I lost my {}", "someone stole my {}", "when will my new {} arrive", "please send a {}"]
things = ["card", "bank card", "debit card", "credit card"]
texts = np.array([ask.format(thing) for thing in things for ask in asks])
labels = np.array([0, 0, 1, 1] * len(things))
model = keras_hub.models.TextClassifier.from_preset(
    "hf://sentence-transformers/all-MiniLM-L6-v2", num_classes=2
)
model.preprocessor.sequence_length = 10
model.backbone.token_embedding.trainable = False
model.compile(keras.optimizers.Adam(2e-4))
model.fit(texts, labels, batch_size=8, epochs=8, validation_split=0.5, verbose=0)
new = open("new.txt").read().splitlines()
np.save("expected.npy", keras.ops.softmax(model.predict(new, verbose=0)))
"""
IMAGES = """
import keras
import keras_hub
import numpy as np

photos = keras.utils.image_dataset_from_directory("photos", image_size=(20, 20), shuffle=False)
model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k", num_classes=2)
model.preprocessor.image_size = (32, 32)
model.backbone.trainable = False
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(photos, verbose=0)
np.save("expected.npy", keras.ops.softmax(model.predict(photos, verbose=0)))
np.save("loss.npy", model.evaluate(photos, verbose=0, return_dict=True)["loss"])
"""
FROM_PYTHON = """
import keras
import keras_hub
import numpy as np
import trialrun

texts, labels = np.array(["ab a", "b ab"] * 4), np.array([1, 0] * 4)


def make():
    keras.utils.set_random_seed(0)
    words = ["<s>", "<pad>", "</s>", "<mask>", "a", "b", "ab", "Ġ"]
    tokenizer = keras_hub.models.RobertaTokenizer(dict(map(reversed, enumerate(words))), ["a b"])
    model = keras_hub.models.RobertaTextClassifier(
        keras_hub.models.RobertaBackbone(len(words), 1, 1, 4, 4, dropout=0.0),
        num_classes=2,
        preprocessor=keras_hub.models.RobertaTextClassifierPreprocessor(tokenizer, 6),
    )
    model.compile(keras.optimizers.SGD(0.5))
    return model


by_keras = make()
by_keras.fit(texts, labels, batch_size=8, epochs=3, verbose=0)
expected = keras.ops.softmax(by_keras.predict(texts, verbose=0))
data = {"train": (texts, labels), "val": (texts, labels)}
settings = "id=a train.epochs=3 train.batch_size=8 data.test_fraction=0 tracking.mode=offline"
trialrun.run(f"{settings} diagnostics.pictures=false", model=make(), data=data)
stored = trialrun.load("a@last")
np.testing.assert_allclose(stored.predict(list(texts)).filter(like="prob_"), expected, atol=1e-5)
stored = trialrun.load("a")
np.testing.assert_allclose(
    stored.predict(list(texts)).filter(like="prob_"),
    keras.ops.softmax(stored.network.predict(texts, verbose=0)),
    atol=1e-5,
)
"""
WITH_PRIVATE_NAMES = (
    "tests/nn",
    "tests/keras_fit/test_compiled.py",
    "tests/keras_fit/test_own_step_engine.py",
)


@pytest.fixture
def python(tracked, program, monkeypatch):
    """Runs Python with the extra `hub`, which `make test-slow` installs, and gives its stdout."""
    packages = Path(os.environ.get("HUB_PACKAGES", ROOT / ".venv/hub/site-packages"))
    if not packages.is_dir():
        program("a folder with KerasHub")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(packages), str(ROOT)]))

    def run(*words, code=0, cwd=tracked.path):
        done = subprocess.run([sys.executable, *words], cwd=cwd, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    return run


def leave_the_hub(monkeypatch, folder):
    monkeypatch.setenv("HF_HOME", str(folder / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def probs(table):
    table = pd.read_csv(io.StringIO(table)) if isinstance(table, str) else table
    return table.filter(like="prob_").to_numpy()


def test_the_tested_versions_are_those_that_the_extra_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements-hub.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    keras = [one for one in project["dependencies"] if one.startswith("keras")]
    for wanted in map(Requirement, [*project["optional-dependencies"]["hub"], *keras]):
        assert pinned[wanted.name] in wanted.specifier


@pytest.mark.slow
def test_a_text_task_resumes_and_is_served_from_text(tracked, python, monkeypatch, tmp_path):
    new = ["my card was stolen", "has my card been sent yet"]
    tracked.write("new.txt", "\n".join(new))
    tracked.write("train.py", TEXT)
    python(ROOT / "run.py", "train.py", "id=a", "train.stop_at=3", "tracking.register=a", *QUIET)
    assert tracked.run("a").checkpoints == [3]
    python(ROOT / "run.py", "resume", "a")
    assert tracked.run("a").result["exact"]
    expected = np.load(tracked.path / "expected.npy")
    assert expected.argmax(1).tolist() == [0, 1]

    leave_the_hub(monkeypatch, tmp_path)
    predicted = python(ROOT / "run.py", "predict", "a", "new.txt")
    assert probs(predicted) == pytest.approx(expected, abs=1e-4)
    with serving(tracked, "models:/a/1", tmp_path) as ask:
        served = ask(json.dumps({"inputs": new}), "application/json")
    assert probs(served) == pytest.approx(expected, abs=1e-4)
    (requirements,) = tracked.home.glob("**/models/**/requirements.txt")
    assert "tensorflow-text==" in requirements.read_text()


@pytest.mark.slow
def test_an_image_task_takes_files(tracked, python, monkeypatch, tmp_path):
    rng, files = np.random.default_rng(0), []
    for name in ("dark/0", "dark/1", "light/0", "light/1"):
        files.append(file := tracked.path / f"photos/{name}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 128, (20, 20, 3), "uint8") + np.uint8(127 * ("light" in name))
        Image.fromarray(pixels).save(file)
    tracked.write("train.py", IMAGES)
    python(ROOT / "run.py", "train.py", "id=a", "tracking.register=a", *QUIET)
    expected = pytest.approx(np.load(tracked.path / "expected.npy"), abs=1e-4)

    leave_the_hub(monkeypatch, tmp_path)
    monkeypatch.delenv("PYTHONPATH")  # Nor does it need KerasHub.
    assert probs(tracked("predict", "a", "photos").out) == expected
    scores = tracked("evaluate", "a", "--data", "photos", "--json").json["metrics"]
    assert scores["test/loss"] == pytest.approx(np.load(tracked.path / "loss.npy"), abs=1e-4)
    contents = [base64.b64encode(file.read_bytes()).decode() for file in files]
    with serving(tracked, "models:/a/1", tmp_path) as ask:
        assert probs(ask(json.dumps({"inputs": contents}), "application/json")) == expected


@pytest.mark.slow
def test_a_task_that_is_passed_trains_as_under_fit(tracked, python):
    python(tracked.write("train.py", FROM_PYTHON))


@pytest.mark.slow
def test_the_older_keras_has_the_private_names(python):
    assert python("-c", "import keras; print(keras.__version__)").startswith("3.15.")
    python("-m", "pytest", "-xq", "-m", "not slow", *WITH_PRIVATE_NAMES, cwd=ROOT)
