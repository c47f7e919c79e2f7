"""A script's calls of `fit`: what they leave, and how a run goes on from each."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from tests.harness import ROOT

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
START = """
import json
import keras
import numpy as np

keras.utils.set_random_seed(3)
x = np.random.default_rng(0).normal(size=(100, 4)).astype("float32")
y = (x[:, 0] > x[:, 1]).astype("float32")


def make(optimizer, dropout=0.0, kind=keras.Sequential):
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(dropout)]
    model = kind([keras.Input((4,)), *layers, keras.layers.Dense(1, "sigmoid")])
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    return model


def show(model, history, **more):
    state = [float(np.sum(one)) for one in (*model.weights, *model.optimizer.variables)]
    found = {"keys": list(history.history), "epochs": history.epoch, "params": history.params}
    numbers = [*state, *(one for values in history.history.values() for one in values)]
    print(json.dumps(found | more | {"numbers": numbers}))
"""
AS_KERAS = """
options = {"shuffle": False, "verbose": 0, "validation_split": 0.2}
model = make(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 20)))
show(model, model.fit(x, y, epochs=2, **options))
show(model, model.fit(x, y, initial_epoch=2, epochs=5, validation_freq=2, **options))

model.layers[0].trainable = False
model.compile(keras.optimizers.SGD(0.5, momentum=0.9, use_ema=True), "mse")
slow = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
show(model, model.fit(x, y, epochs=2, callbacks=[slow], **options))


class Wrapped(keras.Sequential):
    def fit(self, inputs, targets, **options):
        return super().fit(2 * inputs, targets, **options)


model = make(keras.optimizers.SGD(30.0), kind=Wrapped)
stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
show(model, model.fit(x, y, epochs=30, callbacks=[stop], **options), stopped=stop.stopped_epoch)
"""
TWO_STAGES = """
rates = []


def note(epoch, logs):
    rates.append(float(model.optimizer.learning_rate))
    print("epoch", epoch, logs["loss"])


callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=note),
    keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
]
for rate in (0.05, 0.01):
    model = make(keras.optimizers.Adam(rate), dropout=0.2)
    history = model.fit(x, y, 20, 3, 0, callbacks, validation_split=0.2)
    show(model, history, rates=rates, draw=np.random.rand())
    model.load_weights("best.weights.h5")
    print(model.evaluate(x, y, verbose=0))
model.set_weights([0.9 * weight for weight in model.get_weights()])
print(model.evaluate(x[80:], y[80:], verbose=0)[0])
print(model.predict(x[:2], verbose=0).ravel().tolist())
"""


def printed(done):
    return done.out.splitlines()[1:]


@pytest.mark.slow
def test_each_call_leaves_what_keras_leaves(project):
    project.write("train.py", START + AS_KERAS)
    plain = subprocess.run(
        [sys.executable, "train.py"], cwd=project.path, capture_output=True, text=True, check=True
    )
    done = project("train.py", "id=a", *QUIET)
    assert "Keras's own fit" not in done.err
    pairs = list(zip(printed(done), plain.stdout.splitlines(), strict=True))
    assert len(pairs) == 4
    for ours, theirs in (map(json.loads, pair) for pair in pairs):
        assert ours.pop("numbers") == pytest.approx(theirs.pop("numbers"), rel=1e-3, abs=1e-4)
        assert ours == theirs
    run = project.run("a")
    assert [step for step, _ in run.curve("val/loss")][:4] == [3, 6, 12, 18]
    assert run.result["best"]["value"] == min(value for _, value in run.curve("val/loss")[5:])


@pytest.fixture(scope="module")
def unbroken(shared_project):
    shared_project.write("train.py", START + TWO_STAGES)
    return shared_project("train.py", "id=whole", *QUIET)


@pytest.mark.parametrize(
    "step", [pytest.param(5, marks=pytest.mark.slow), pytest.param(12, marks=pytest.mark.slow), 18]
)
def test_a_paused_script_ends_with_the_same_bits_and_prints(shared_project, unbroken, step):
    project, id = shared_project, f"at-{step}"
    project("train.py", f"id={id}", f"train.stop_at={step}", *QUIET)
    assert (project.run(id).result["status"], project.run(id).result["step"]) == ("paused", step)
    done = project("resume", id)
    assert printed(done) == printed(unbroken)
    run, whole = project.run(id), project.run("whole")
    assert (run.digest, run.result["exact"], run.result["step"]) == (whole.digest, True, 24)
    assert run.results_of_training == whole.results_of_training


def test_the_model_is_scored_and_stored_as_the_script_leaves_it(shared_project, unbroken):
    import keras
    import numpy as np

    run = shared_project.run("whole")
    x = np.random.default_rng(0).normal(size=(100, 4))[:2]
    found = keras.saving.load_model(run.path / "model.keras")(x).numpy().ravel()
    assert found == pytest.approx(json.loads(printed(unbroken)[-1]), abs=1e-6)
    assert run.result["best"]["value"] == pytest.approx(float(printed(unbroken)[-2]), rel=1e-5)


@pytest.mark.slow
def test_a_refused_resume_leaves_the_run_as_it_was(shared_project, unbroken):
    run = shared_project.run("whole")
    before, config = run.result, yaml.safe_load((run.path / "config.yaml").read_text())
    assert "Use rerun" in shared_project("resume", "whole", "train.epochs=9", code=2).err
    times = {"updated": 0, "idle": 0, "crc32": 0}
    assert run.result | times == before | times
    assert yaml.safe_load((run.path / "config.yaml").read_text()) == config


@pytest.mark.slow
def test_other_code_after_a_finished_stage_is_not_exact(project):
    project.write("train.py", START + TWO_STAGES)
    project("train.py", "id=a", "train.stop_at=12", *QUIET)
    project.write("train.py", START + TWO_STAGES.replace("(0.05, 0.01)", "(0.05, 0.02)"))
    assert "the code has changed" in project("resume", "a", "--current-code").err
    assert not project.run("a").result["exact"]


@pytest.mark.slow
def test_a_setting_that_nothing_follows_is_refused(project):
    project.write("loop.py", "print('no fit here')")
    assert "had no effect" in project("loop.py", "optimizer.lr=0.1", *QUIET, code=2).err
    gan = """
class Pair(keras.Sequential):
    def train_step(self, data):
        for optimizer, weight in zip(self.own, self.weights):
            optimizer.apply([weight * 1.0], [weight])
        return {"loss": 0.0}


model = make("sgd", kind=Pair)
model.own = [keras.optimizers.SGD(), keras.optimizers.SGD()]
model.fit(x, y)
"""
    project.write("train.py", START + gan)
    assert "lacks optimizer.lr" in project("train.py", "optimizer.lr=0.1", *QUIET, code=2).err


@pytest.mark.slow
def test_a_lost_ending_is_made_again(shared_project, unbroken):
    project = shared_project
    project("train.py", "id=damaged", "train.stop_at=18", *QUIET)
    (project.run("damaged").path / "stages/1.npz").write_bytes(b"not a zip")
    assert printed(project("resume", "damaged")) == printed(unbroken)
    assert project.run("damaged").results_of_training == project.run("whole").results_of_training


@pytest.mark.slow
def test_other_data_is_refused_on_a_resume(project):
    project.write("train.py", START + 'make("sgd").fit(x + len(open("size").read()), y, epochs=3)')
    project.write("size", "1")
    project("train.py", "id=a", "train.stop_at=5", *QUIET)
    (project.run("a").path / "code/size").unlink(missing_ok=True)
    project.write("size", "12")
    assert "other data" in project("resume", "a", code=2).err


@pytest.mark.slow
def test_the_last_call_can_be_made_longer(project):
    project.write(
        "train.py", START + 'show(m := make("adam", 0.2), m.fit(x, y, epochs=2, verbose=0))'
    )
    long = project("train.py", "id=long", "train.epochs=4", *QUIET)
    project("train.py", "id=short", *QUIET)
    assert printed(project("resume", "short", "train.epochs=4")) == printed(long)
    assert project.run("short").result["objective"]["metric"] == "train/loss"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "optimizer=sgd decay=cosine",
        "backend=mirrored backend.devices=2",
        "learner=prune learner.spare_ends=false",
    ],
)
def test_typed_groups_apply_to_every_call(project, words):
    script = """
model = make("adam")
for _ in range(2):
    history = model.fit(x, y, epochs=9, verbose=0)
zeros = float(np.mean(model.get_weights()[0] == 0))
kind, steps = type(model.optimizer).__name__, int(model.optimizer.iterations.numpy())
show(model, history, kind=kind, steps=steps, zeros=zeros)
"""
    project.write("train.py", START + script)
    common = "optimizer.lr=0.25 train.batch_size=50 train.epochs=3 train.log_every=1"
    found = json.loads(
        printed(project("train.py", "id=a", *words.split(), *common.split(), *QUIET))[0]
    )
    assert (found["kind"], found["steps"]) == ("SGD" if "sgd" in words else "Adam", 12)
    assert (found["zeros"] > 0.3) == ("prune" in words)
    rates = dict(project.run("a").curve("train/lr"))
    assert rates[1] == rates[7] == 0.25
    assert (rates[6] < 0.1) == ("cosine" in words)


@pytest.mark.slow
def test_what_the_engine_cannot_take_runs_under_keras(project):
    script = """
model = make("adam")
model.compile("adam", lambda y, p: (y - p[:, 0]) ** 2 * len(y.numpy()), run_eagerly=True)
show(model, model.fit(x, y, epochs=3, verbose=0, validation_split=0.2))
"""
    project.write("train.py", START + script)
    whole = project("train.py", "id=a", *QUIET)
    assert "restarts on a resume" in whole.err
    run = project.run("a")
    assert [value for _, value in run.curve("val/loss")] == json.loads(printed(whole)[0])[
        "numbers"
    ][-3:]
    assert run.result["best"] == {"step": 9, "value": run.curve("val/loss")[-1][1]}
    assert (run.path / "model.keras").is_file()
    project("train.py", "id=b", "train.stop_at=4", *QUIET)
    assert printed(project("resume", "b")) == printed(whole)
    assert project.run("b").results_of_training == run.results_of_training
    assert "lacks decay" in project("train.py", "decay=cosine", *QUIET, code=2).err


@pytest.mark.slow
def test_a_loop_of_brief_calls_is_traced_only_a_few_times(project):
    script = """
model = make("adam")
for start in range(0, 100, 5):
    history = model.fit(x[start : start + 5], y[start : start + 5], verbose=0)
show(model, history, steps=int(model.optimizer.iterations))
"""
    project.write("train.py", START + script)
    whole = project("train.py", "id=a", *QUIET)
    assert (whole.err.count("Stage "), json.loads(printed(whole)[0])["steps"]) == (3, 20)
    assert len(project.run("a").curve("train/loss")) == 20
    project("train.py", "id=b", "train.stop_at=10", *QUIET)
    assert printed(project("resume", "b")) == printed(whole)
    assert project.run("b").curve("train/loss") == project.run("a").curve("train/loss")


@pytest.mark.slow
def test_a_winner_that_stores_no_model_is_run_once(project):
    script = """
class Net(keras.Model):
    def call(self, values):
        return first(values)


first = make("sgd")
first.fit(x, y, verbose=0)
last = Net()
last.compile("sgd", "mse", run_eagerly=True)
last.fit(x, y, verbose=0)
print("the end")
"""
    project.write("train.py", START + script)
    project("-m", "train.py", "id=a", "seed=0,1", *QUIET)
    log = (project.home / "train/a/trials/0/run.log").read_text()
    assert (log.count("the end"), log.count("No model is stored")) == (1, 1)


def test_a_failure_points_at_the_scripts_line(project):
    project.write("train.py", "import keras\n\nprint('before')\nkeras.Sequential().fit([1], [2])\n")
    done = project("train.py", "id=a", *QUIET, code=1)
    assert done.out == "a\nbefore\n"
    assert re.search(r'Traceback.*\n  File ".*train.py", line 4', done.err)
    assert "runner" not in done.err
    assert project.run("a").result["reason"].endswith("(train.py, line 4)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words", "metric", "most"),
    [
        ("digits", [], "val/loss", 0.4),
        ("folds", ["objective.metric=script/mean_error"], "script/mean_error", 55),
        ("own_loop", [], "val/loss", 0.5),
    ],
)
def test_the_examples_learn(project, name, words, metric, most):
    project.write(f"{name}.py", (ROOT / f"examples/scripts/{name}.py").read_text())
    project(f"{name}.py", "id=a", *words, *QUIET)
    result = project.run("a").result
    assert result["objective"]["metric"] == metric
    assert 0 < result["best"]["value"] < most
