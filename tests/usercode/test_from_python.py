"""Functions, arrays and models that are passed to `trialrun.run` and `trialrun.sweep`."""

import importlib
import json
import os
import random
import runpy
import shutil
import signal
import sys
import textwrap
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled

import trialrun
from runner.usercode import user_code
from runner.usercode.fingerprint import Fingerprint
from tests.harness import ROOT, Run

QUIET = "tracking.mode=offline diagnostics.pictures=false train.steps=8 "
OF_THE_CALL = ("model=", "model._target_", "data=", "data._target_", "home=", "train.stop_at")
X = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
Y = (X.sum(1) > 0).astype("int64")

SCRIPT = """
import keras
import numpy as np

FACTOR = 2

class Scale(keras.layers.Layer):
    def call(self, x):
        return FACTOR * x

def build(width=4):
    layers = [keras.layers.Dense(width), Scale(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *layers])

def load(rows=200):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, (x.sum(1) > 0).astype("int64")
"""


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


@pytest.fixture
def script(project, monkeypatch):
    """Runs text as `python script.py` would, and returns its globals."""

    def run(text=SCRIPT):
        file = project.path / f"script{len(list(project.path.glob('script*')))}.py"
        file.write_text(textwrap.dedent(text))
        main = type(sys)("__main__")
        main.__file__ = str(file)
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(file.read_text(), file, "exec"), vars(main))
        return main

    return run


def is_exact(result):
    return json.loads((result.folder / "result.json").read_text())["exact"]


def test_a_scripts_functions_train_and_the_same_call_continues(script):
    main = script()
    passed = {"model": main.build, "data": (X, Y)}
    whole = trialrun.run(QUIET + "model.width=32", **passed)
    paused = trialrun.run(QUIET + "model.width=32 id=a train.stop_at=4", **passed)
    continued = trialrun.run(QUIET + "model.width=32 id=a", **passed)
    assert (paused.status, continued.status) == ("paused", "finished")
    assert continued.weights_sha256 == whole.weights_sha256
    assert is_exact(continued)
    assert continued.metrics["model/parameters"] == 4 * 32 + 32 + 32 * 2 + 2
    assert continued.history["val/loss"].dropna().equals(whole.history["val/loss"].dropna())
    assert continued.history["val/loss"].min() == continued.best.value
    assert "from_python" not in sys.modules


@pytest.mark.slow
def test_changed_code_is_never_exact_and_never_an_old_result(script, capfd):
    def call(main, words=""):
        return trialrun.run(QUIET + "id=a " + words, model=main.build, data=main.load)

    call(main := script(), "train.stop_at=4")
    main.FACTOR = 3
    result = call(main)
    assert not is_exact(result)
    assert "the code has changed" in capfd.readouterr().err
    same = SCRIPT.replace("FACTOR = 2", "# More.\nFACTOR = 3\nunused = 1")
    assert call(script(same)) == result
    with pytest.raises(trialrun.ConfigError, match=r"model passed from Python \(a value in it"):
        call(script())
    with pytest.raises(trialrun.ConfigError, match="the code of Scale"):
        call(script(same.replace("FACTOR * x", "FACTOR + x")))


@pytest.mark.slow
def test_a_finished_id_refuses_other_arrays_and_other_hooks():
    def call(y, patience):
        hooks = [keras.callbacks.EarlyStopping(patience=patience)]
        return trialrun.run(QUIET + "id=a model.widths=[2]", data=(X, y), hooks=hooks)

    assert call(Y, 9) == call(Y.copy(), 9)
    with pytest.raises(trialrun.ConfigError, match=r"the data .* has changed"):
        call(1 - Y, 9)
    with pytest.raises(trialrun.ConfigError, match="the hook EarlyStopping"):
        call(Y, 8)


@pytest.mark.parametrize(
    "text",
    [
        "def made(x, by={}): return x * by",
        "def outer(by): return lambda: by\nmade = outer(np.full(3, {}))",
        "import datetime\nDAY = datetime.date(2020, 1, {})\ndef made(): return DAY",
        "import dataclasses\n@dataclasses.dataclass\nclass C: a: int = {}\nmade = C()",
        "class C(keras.callbacks.Callback):\n def __init__(self, by): self.k = by\nmade = C({})",
        "import tensorflow as tf\n@tf.function\ndef made(x): return x * {}",
        "O = keras.optimizers.SGD({}.0)\ndef made(): return O",
        "N = {}\nmade = keras.Sequential([keras.layers.Lambda(lambda x: x * N)])",
        "made = build()\nFACTOR = {}",
        "made = build({})",
        "made = build()\nmade.compile('sgd', lambda y, p: {} * (y - p))",
    ],
)
def test_digests_follow_what_an_object_does_and_not_where_it_is_written(script, text):
    def digests(number, before=""):
        found = Fingerprint(script(before + SCRIPT + text.format(number)).made)
        return found.code, found.values

    assert digests(1) == digests(1, "# Moved.\n") != digests(2)


SECRETIVE = """
import functools, os, types

FIRST = os.environ["PLANTED_1"]
settings = types.SimpleNamespace(db={"where": os.environ["PLANTED_2"]})
client = functools.partial(lambda who: None, who=os.environ["PLANTED_3"])

class Notify(keras.callbacks.Callback):
    def __init__(self, address):
        self.address = address

def model(width=3, source=FIRST, kind="plain"):
    return build(width)

def data(source=os.environ["PLANTED_4"]):  # As written.
    client(), settings.db
    return load()

def train(words):
    import trialrun
    return trialrun.run(words, model=model, data=data, hooks=[Notify(os.environ["PLANTED_5"])])
"""


@pytest.mark.slow
def test_the_script_is_stored_as_written_and_no_value_is(project, script, monkeypatch):
    for number in range(1, 6):  # No screen knows these for secrets.
        monkeypatch.setenv(f"PLANTED_{number}", f"marmalade{number}")
    main = script(SCRIPT + SECRETIVE)
    os.chmod(main.__file__, 0o600)
    result = main.train("id=a train.steps=8 diagnostics.pictures=false")
    stored = result.folder / "code/from-python/script0.py"
    assert stored.read_text() == SCRIPT + SECRETIVE
    assert stored.stat().st_mode & 0o777 == 0o600
    files = [file for file in project.home.rglob("*") if file.is_file()]
    assert not [file for file in files if b"marmalade" in file.read_bytes()]
    parameters = json.loads((result.folder / "origin.json").read_text())["parameters"]
    assert (parameters["model.width"], parameters["model.kind"]) == (3, "plain")


def test_a_renewed_token_is_no_change():
    def digest(token, name):
        return Fingerprint(partial(print, api_key=token, name=name)).values

    assert digest("hunter22", "a") == digest("hunter33", "a") != digest("hunter22", "b")


@pytest.fixture
def mine(project, monkeypatch):
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project.write("mine.py", SCRIPT)
    yield importlib.import_module("mine")
    del sys.modules["mine"]


@pytest.mark.parametrize(
    "edit", [("FACTOR * x", "-FACTOR * x"), ("FACTOR = 2", "FACTOR = 3"), ("width=4", "width=5")]
)
def test_a_module_that_was_edited_after_its_import_is_not_stored(project, mine, edit):
    project.write("mine.py", SCRIPT.replace(*edit))
    with pytest.raises(trialrun.ConfigError, match="mine was edited after it was imported"):
        user_code.snapshot({"_target_": "mine.build"}, project.path / "code")
    importlib.reload(mine)
    user_code.snapshot({"_target_": "mine.build"}, project.path / "code")
    assert edit[1] in (project.path / "code/mine.py").read_text()


@pytest.mark.slow
def test_an_edited_module_starts_no_run_until_it_is_reloaded(project, mine):
    words = QUIET + "model=custom model._target_=mine.build "
    assert is_exact(trialrun.run(words + "id=a train.stop_at=4", data=mine.load))
    project.write("mine.py", SCRIPT.replace("FACTOR * x", "-FACTOR * x"))
    for id in "ab":
        with pytest.raises(trialrun.ConfigError, match="edited after it was imported"):
            trialrun.run(words + f"id={id}", data=mine.load)
    assert [folder.name for folder in project.home.glob("*/*")] == ["a"]
    importlib.reload(mine)
    assert not is_exact(trialrun.run(words + "id=a", data=mine.load))


@pytest.mark.slow
def test_the_command_line_uses_the_model_and_says_how_to_continue(project, script):
    main = script()
    trialrun.run(QUIET + "id=done", model=main.build, data=main.load)
    trialrun.run(QUIET + "id=paused train.stop_at=4", model=main.build, data=main.load)
    for command in ("resume", "rerun"):
        assert "repeat that call with the run's id" in project(command, "paused", code=2).err
    assert project.run("paused").result["status"] == "paused"
    np.savez("other.npz", x=X, y=Y)
    project("export", "done", "--output", "done.tar.gz")
    model = trialrun.load("done")
    predicted = model.predict(X)
    assert trialrun.load("done.tar.gz").predict(X).equals(predicted)
    accuracy = ((predicted["prob_1"] > 0.5) == Y).mean()
    assert model.evaluate(data="other.npz")["accuracy"] == pytest.approx(accuracy)


CHECK = """
def check(report):
    (file,) = HOME.glob("*/*/launcher/.*passed")
    assert file.stat().st_mode & 0o777 == 0o600
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launchers_workers_get_the_objects_and_leave_no_copy(project, script, launcher):
    main = script(SCRIPT + CHECK)
    main.HOME = project.home
    words = QUIET + f"sweep.workers=1 seed=0 hydra/launcher={launcher}"
    swept = trialrun.sweep(words, model=main.build, data=(X, Y), hooks=[main.check])
    assert list(swept.trials["status"]) == ["finished"]
    files = [file for file in project.home.rglob("*") if file.is_file()]
    assert not [file for file in files if X[:4].tobytes() in file.read_bytes()]


WITH_LOCAL_WORKERS = """
import trialrun

arrays = load()
backend = "backend=multi_worker backend.local_workers=2 backend.trusted_network=true"
trialrun.run(f"id=a train.steps=4 tracking.mode=offline {backend}", model=build, data=arrays)
"""


@pytest.mark.slow
def test_local_workers_get_the_objects(isolated):
    isolated.write("train.py", SCRIPT + WITH_LOCAL_WORKERS)
    isolated("show", "a", before=partial(runpy.run_path, "train.py", run_name="__main__"))
    assert isolated.run("a").result["status"] == "finished"


@pytest.mark.slow
def test_the_call_continues_a_run_whose_source_was_regenerated(project):
    kinds, folder = ROOT / "tests/fixtures/release-5/kinds", project.home / "functions/stored"
    shutil.copytree(kinds / "paused/functions/stored", folder)
    words = [word for word in Run(folder).result["overrides"] if not word.startswith(OF_THE_CALL)]
    text = (kinds / "script.py").read_text().replace("sys.argv[1:]", repr(["functions", *words]))
    project.write("script.py", text)
    project("show", "stored", before=partial(runpy.run_path, "script.py", run_name="__main__"))
    (then,) = json.loads((kinds / "expected/functions.json").read_text())["resumed"]
    result = Run(folder).result
    assert result["metrics"]["val/loss"] == pytest.approx(then["val/loss"], rel=1e-3)
    assert (result["status"], result["exact"]) == ("finished", False)
    assert [file.name for file in (folder / "code").rglob("*.py")] == ["script.py"]


def test_a_built_model_is_trained_in_place_and_callbacks_are_called(script):
    def compiled():
        model = script().build()
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    model, again, epochs = compiled(), compiled(), []
    before = model.get_weights()[0]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch))
    trialrun.run(QUIET + "id=a", model=model, data=(X, Y), hooks=[callback])
    assert epochs[:2] == [0, 1]
    assert (model.get_weights()[0] != before).all()
    stored = trialrun.load("a").predict(X)["prob_1"]
    np.testing.assert_allclose(keras.ops.softmax(model(X))[:, 1], stored, atol=1e-6)
    trialrun.run(QUIET + "id=a", model=again, data=(X, Y), hooks=[callback])
    np.testing.assert_array_equal(again.get_weights()[0], model.get_weights()[0])


@pytest.mark.slow
def test_a_model_that_is_built_again_continues_exactly(script):
    def train(words):
        keras.utils.set_random_seed(1)
        return trialrun.run(QUIET + words, model=main.build(), data=(X, Y))

    main = script()
    whole, _, continued = train(""), train("id=a train.stop_at=4"), train("id=a")
    assert continued.weights_sha256 == whole.weights_sha256
    assert is_exact(continued)


@pytest.mark.slow
def test_a_sweep_sends_a_dataset_to_its_workers_and_stores_no_pickle(project, script):
    main = script()
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
    words = QUIET + "sweep.workers=1 model.width=2,8"
    swept = trialrun.sweep(words, model=main.build, data=dataset)
    assert list(swept.trials["status"]) == ["finished", "finished"]
    width = swept.best_settings["model.width"]
    alone = trialrun.run(QUIET + f"model.width={width}", model=main.build, data=dataset)
    assert alone.weights_sha256 == swept.best_trial.weights_sha256
    files = [file for file in project.home.rglob("*") if file.is_file()]
    assert not [file for file in files if file.read_bytes()[:1] == b"\x80"]
    parameters = json.loads((swept.best_trial.folder / "origin.json").read_text())["parameters"]
    assert (parameters["model.width"], parameters["optimizer"]) == (width, "adam")


@pytest.mark.parametrize(
    ("call", "words", "passed", "message"),
    [
        (trialrun.run, "model=convnet", {"model": dict}, "both choose it"),
        (trialrun.run, "", {"model": "convnet"}, "Pass a Keras model"),
        (trialrun.run, "", {"data": "table.csv"}, "data=csv"),
        (trialrun.sweep, "seed=0,1", {"model": keras.Sequential()}, "a model of its own"),
        (trialrun.sweep, "seed=0,1", {"data": (row for row in X)}, "cannot be sent"),
    ],
)
def test_what_cannot_work_is_refused(project, call, words, passed, message):
    with pytest.raises(trialrun.ConfigError, match=message):
        call(QUIET + words, **passed)
    assert not list(project.home.glob("*/*"))


def test_the_callers_process_is_left_as_it_was(monkeypatch):
    def observed(action):
        keras.utils.set_random_seed(7)
        keras.random.normal([1]), tf.random.normal([1])
        action()
        return (
            *(random.random(), np.random.rand(), float(tf.random.normal([]))),
            *(float(keras.random.normal([1])[0]), keras.config.dtype_policy().name),
            *(is_op_determinism_enabled(), dict(os.environ), list(sys.path), os.getcwd()),
            *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)),
        )

    def use_trialrun():
        trialrun.run(QUIET + "id=a model.widths=[2]", data=(X, Y))
        trialrun.load("a").predict(X)
        with pytest.raises(ZeroDivisionError):
            trialrun.run(QUIET, model=lambda: 1 / 0, data=(X, Y))

    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    disable_op_determinism()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert observed(use_trialrun) == observed(lambda: None)
    finally:
        keras.config.set_dtype_policy("float32")
