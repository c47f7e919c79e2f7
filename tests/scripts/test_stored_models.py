"""The model of a script's run, used without the script."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import trialrun
from runner.errors import WeightsError
from runner.serving.pyfunc import _load_pyfunc

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
START = """
import json
import keras
import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
x = rng.normal(size=(48, 4)).astype("float32")
y = (x[:, 0] > x[:, 1]).astype("int32") + (x[:, 2] > 0)
inputs = x


class Scaled(keras.layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, values):
        return values * self.factor
"""
END = """
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(inputs, y, epochs=2, verbose=0)
probs = model.predict(inputs, verbose=0).astype("float32").tolist()
scores = model.evaluate(inputs, y, verbose=0, return_dict=True)
open("expected.json", "w").write(json.dumps({"probs": probs} | scores))
"""
ARRAYS = 'np.savez("data.npz", x=x, y=y)\n'
SUBCLASSED = """
class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.scaled, self.last = Scaled(), keras.layers.Dense(3, "softmax")
        self.rnn = keras.layers.GRU(3)

    def call(self, values):
        return self.last(self.rnn(self.scaled(values)[..., None]))


model = Net()
"""
OWN_FUNCTION = """
def squash(values):
    return keras.ops.tanh(2 * values)


layers = [keras.layers.Dense(4, squash), keras.layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((4,)), *layers])
"""
MIXED = """
keras.mixed_precision.set_global_policy("mixed_bfloat16")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
"""
SEVERAL = """
inputs = [x[:, :3], x[:, 3:]]
given = [keras.Input((3,), name="sizes"), keras.Input((1,), name="age")]
joined = Scaled()(keras.ops.concatenate(given, 1))
model = keras.Model(given, keras.layers.Dense(3, "softmax")(joined))
np.savez("data.npz", sizes=inputs[0], age=inputs[1], y=y)
"""
TEXT = """
inputs = np.array([f"{word} pump" for word in np.array(["fine", "worn", "blocked"])[y]], object)
words = keras.layers.TextVectorization(output_mode="multi_hot")
words.adapt(inputs)
text = keras.Input((), dtype="string", name="note")
model = keras.Model(text, keras.layers.Dense(3, "softmax")(Scaled()(words(text) * 1.0)))
pd.DataFrame({"note": inputs, "state": y}).to_csv("data.csv", index=False)
"""
IMAGES = """
y, inputs = np.sort(y), rng.integers(0, 256, (48, 6, 6, 3), "uint8")
layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((6, 6, 3)), *layers])
np.save("pixels.npy", inputs), np.save("labels.npy", y)
"""
EVERY = ("keras", "saved_model", "archive", "litert", "litert_int8")


def train(project, text):
    project.write("train.py", START + text + END)
    project("train.py", "id=a", *QUIET)
    (project.path / "train.py").unlink()
    stored = project.run("a").path / "code/train.py"
    stored.write_text(f"raise SystemExit('It was run.')\n{stored.read_text()}")
    return json.loads((project.path / "expected.json").read_text())


def probs(table):
    table = pd.read_csv(io.StringIO(table)) if isinstance(table, str) else table
    return table.filter(like="prob_").to_numpy()


def assert_scores(project, data, expected, tolerance=1e-5):
    scores = project("evaluate", "a", "--data", data, "--json").json["metrics"]
    assert scores["test/loss"] == pytest.approx(expected["loss"], abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "data", "formats", "tolerance"),
    [
        pytest.param(SUBCLASSED + ARRAYS, "data.npz", EVERY[:4], 1e-5, id="subclassed"),
        pytest.param(OWN_FUNCTION + ARRAYS, "data.npz", EVERY[:2], 1e-5, id="function"),
        pytest.param(MIXED + ARRAYS, "data.npz", ("saved_model", "litert"), 2e-2, id="mixed"),
        pytest.param(SEVERAL, "data.npz", ("litert_int8",), 1e-5, id="several"),
        pytest.param(TEXT, "data.csv", ("archive",), 1e-5, id="text"),
    ],
)
def test_it_predicts_scores_and_exports(project, text, data, formats, tolerance):
    expected = train(project, text)
    wanted = pytest.approx(np.array(expected["probs"]), abs=tolerance)
    assert probs(project("predict", "a", data).out) == wanted
    assert_scores(project, data, expected, tolerance)
    for format in formats:
        done = project("export", "a", "--format", format, "--data", data, "--json").json
        if format != "keras":  # That needs the classes.
            assert done["after"] == pytest.approx(expected["loss"], abs=5e-2)
    file = project.path / data
    request = pd.read_csv(file) if data.endswith("csv") else dict(np.load(file))
    served = _load_pyfunc(project.run("a").path).predict(request.get("x", request))
    assert probs(served) == wanted


@pytest.mark.slow
def test_it_scores_folders_of_images(project):
    expected = train(project, IMAGES)
    pixels, labels = (np.load(project.path / f"{name}.npy") for name in ("pixels", "labels"))
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder := project.path / "photos" / ("ant", "bee", "cat")[label]).mkdir(0o777, True, True)
        Image.fromarray(image).save(folder / f"{index}.png")
    assert_scores(project, "photos", expected)
    (project.path / "photos/ant").rename(project.path / "ant")
    assert "2 folders, for 3 classes" in project("evaluate", "a", "--data", "photos", code=3).err
    assert "Name labelled data with --data" in project("evaluate", "a", code=2).err


@pytest.mark.slow
def test_its_classes_must_be_as_they_were(project, monkeypatch):
    expected = train(project, SEVERAL)

    def load(text):
        names = {"__name__": "__main__"}
        exec(text, names)
        monkeypatch.setattr("__main__.Scaled", names["Scaled"], raising=False)
        return trialrun.load("a", home=project.home).network([names["x"][:, :3], names["x"][:, 3:]])

    assert load(START).numpy() == pytest.approx(np.array(expected["probs"]), abs=1e-5)
    with pytest.raises(WeightsError, match="The code of Scaled has changed"):
        load(START.replace("values * self", "values + self"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "command", "problem"),
    [
        pytest.param("", "predict", "never calls fit", id="no fit"),
        pytest.param(SUBCLASSED, "predict", "declares no keras.Input", id="subclassed"),
        pytest.param(MIXED, "evaluate", "does not know its targets", id="sequential"),
    ],
)
def test_what_the_engine_did_not_train_says_what_it_lacks(project, text, command, problem):
    fit = """model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
model.fit(x, y)"""
    project.write("train.py", START + ARRAYS + (text and text + fit))
    project("train.py", "id=a", *QUIET)
    data = ("--data", "data.npz") if command == "evaluate" else ("data.npz",)
    done = project.start(command, "a", *data).wait()
    assert done.code in (2, 3, 4, 5)
    assert problem in done.err
