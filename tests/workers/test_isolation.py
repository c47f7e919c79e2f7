"""A trial sees nothing of another, and what a module draws as it is imported is drawn again."""

import inspect
import runpy
from functools import partial
from pathlib import Path

import keras
import pytest

from tests.harness import Run, Sweep, mlflow_runs

pytestmark = pytest.mark.slow

CODE = """
    import os
    import keras, numpy as np, tensorflow as tf
    from keras import callbacks, optimizers

    def data():
        x = np.random.default_rng(0).normal(size=(80, 3)).astype("float32")
        return x, np.sin(2 * x[:, :1])

    def net(optimizer="SGD"):
        print("in process", os.getpid())
        layers = [keras.layers.Dense(4, "tanh", name="first"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,)), *layers])
        kind = getattr(optimizers, optimizer)
        if optimizer == "LossScaleOptimizer":
            made = kind(optimizers.RMSprop())
        elif optimizer == "MultiOptimizer":
            made = kind(optimizers.OptimizerMap(optimizers.SGD(), {"first/.*": optimizers.Adam()}))
        else:
            made = kind(0.05)
        model.compile(made, "mse")
        return model
"""
WORDS = ("name=digits", "train.epochs=3", "train.batch_size=16", "backend.threads=1")
NAMED = ("data=custom", "data._target_=mine.data", "model=custom", "model._target_=mine.net")


def shipped(module, base):
    kinds = inspect.getmembers(module, inspect.isclass)
    return [name for name, kind in kinds if issubclass(kind, base) and kind is not base]


def processes(sweep):
    logs = [(trial.path / "run.log").read_text() for trial in sweep.trials]
    return {log.partition("in process ")[2].split()[0] for log in logs}


def script(project, text):
    """Run text as a script, in a process in which TensorFlow has run no op."""
    project.write("script.py", text)
    run = partial(runpy.run_path, "script.py", run_name="__main__")
    project("--version", before=run)


def test_no_optimizer_starts_from_another_trials_state(project):
    project.write("mine.py", CODE)
    names = shipped(keras.optimizers, keras.Optimizer)
    words = (*WORDS, *NAMED, f"model.optimizer={','.join(names)}", "sweep.workers=1")
    both = project.sweep(*words, "seed=0,1")
    assert len(processes(both)) == 1
    # Each optimizer has a step of its own, so here no trial calls another's.
    alone = project.sweep(*words, "seed=1", id="alone")
    seconds = [one for one, row in zip(both.trials, both.table, strict=True) if row["seed"] == "1"]
    expected = {name: one.digest for name, one in zip(names, alone.trials, strict=True)}
    assert {name: one.digest for name, one in zip(names, seconds, strict=True)} == expected
    name = "ScheduleFreeAdamW"
    assert (
        project.train(*WORDS, *NAMED, f"model.optimizer={name}", "seed=1").digest == expected[name]
    )


CALLBACKS = {
    "CSVLogger": "'logs/epochs.csv'",
    "EarlyStopping": "patience=2, min_delta=9, restore_best_weights=True",
    "LearningRateScheduler": "lambda epoch, rate: 0.9 * rate",
    "ModelCheckpoint": "'best.keras', save_best_only=True",
    "ReduceLROnPlateau": "patience=1, min_delta=9",
}
# A run refuses the first, the second holds others, and the last two need a library and a server.
NOT_RUN = {"BackupAndRestore", "CallbackList", "OrbaxCheckpoint", "RemoteMonitor"}
OWN = """
    class Halve(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.seen = []

        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 0.2 * 0.5 ** len(self.seen)
            self.seen.append(epoch)
"""
CALL = """
    import trialrun
    words = "{words} tracking.mode=offline diagnostics.pictures=false "
    given = dict(model=net, data={data}, hooks=[{hooks}])
    trialrun.sweep(words + "id=swept seed=0,1 sweep.workers=1", **given)
    trialrun.run(words + "id=alone seed=1", **given)
"""
call = partial(CALL.format, words=" ".join(WORDS), data="data()")


def test_keras_callbacks_reach_each_trial_as_given_and_write_into_its_folder(project):
    names = sorted({*shipped(keras.callbacks, keras.callbacks.Callback)} - NOT_RUN)
    hooks = ", ".join(f"callbacks.{name}({CALLBACKS.get(name, '')})" for name in names)
    (project.path / "logs").mkdir()
    script(project, CODE + call(hooks=hooks))
    sweep, alone = project.swept(), project.run("alone")
    assert sweep.trials[1].digest == alone.digest
    for trial in sweep.trials:
        assert (trial.path / "callbacks/best.keras").is_file()
        assert list(trial.path.glob("callbacks/logs/train/events.*"))
    written = (sweep.trials[1].path / "callbacks/logs/epochs.csv").read_text()
    assert written == (project.path / "logs/epochs.csv").read_text()


def test_early_stopping_that_is_passed_costs_no_new_process(project):
    script(project, CODE + call(hooks=f"callbacks.EarlyStopping({CALLBACKS['EarlyStopping']})"))
    assert project.swept().trials[1].digest == project.run("alone").digest
    assert len(processes(project.swept())) == 1


def test_a_callback_and_a_dataset_that_count_start_anew_in_each_trial(project):
    growing = """
    class Growing(keras.utils.PyDataset):
        scale = 1

        def __len__(self):
            return 2

        def __getitem__(self, index):
            x, y = data()
            return self.scale * x[index::5], y[index::5]

        def on_epoch_end(self):
            self.scale += 1
    """
    for folder, options in {
        "callback": {"hooks": "Halve()"},
        "dataset": {"hooks": "", "data": "dict(train=Growing(), val=data())"},
    }.items():
        script(
            project,
            CODE + OWN + growing + call(**options, words=f"{' '.join(WORDS)} home={folder}"),
        )
        home = project.path / folder / "digits"
        assert Sweep(home / "swept").trials[1].digest == Run(home / "alone").digest


def test_a_worker_sets_its_threads_before_a_passed_hook_imports_a_layer(project):
    project.write("mine.py", CODE + OWN + "    flip = keras.layers.RandomFlip()\n")
    script(
        project,
        f"""
        import sys; sys.path.insert(0, ".")
        import mine, trialrun
        words = "{" ".join(WORDS)} tracking.mode=offline id=swept seed=0,1 sweep.workers=1"
        trialrun.sweep(words, model=mine.net, data=mine.data, hooks=[mine.Halve()])
        """,
    )
    assert project.swept().statuses == ["finished"] * 2


def test_threads_that_a_variable_has_set_can_be_asked_for(project, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "1")
    words = " ".join([*WORDS, "tracking.mode=offline diagnostics.pictures=false id=one"])
    script(project, f"{CODE}\n    import trialrun; trialrun.run({words!r}, model=net(), data=data)")
    assert project.run("one").result["status"] == "finished"


AT_THE_TOP = """
    import random
    import keras, numpy as np, tensorflow as tf

    x = np.random.normal(size=(64, 3)) + random.random() + keras.random.normal((64, 3)).numpy()
    x = x.astype("float32") + tf.random.normal((64, 3)).numpy()
    rows = tf.data.Dataset.from_tensor_slices((x, x[:, :1]))
    rows = rows.shuffle(64, reshuffle_each_iteration=False)
    noisy = rows.skip(16).batch(16).map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(1)]

    def data():
        return {"train": noisy, "val": rows.take(16).batch(16)}

    def net():
        model = keras.Sequential([keras.Input((3,)), *layers[:1], *layers[2:]])
        print("starts from", model.get_weights()[0].sum(), "and", x.sum())
        model = keras.Sequential([keras.Input((3,)), *layers]) if DROPS else model
        model.compile(keras.optimizers.SGD(RATE), "mse")
        return model
"""


def test_what_a_module_draws_at_its_top_is_the_same_in_a_run_its_resume_and_its_trial(project):
    project.write("mine.py", AT_THE_TOP + "    DROPS, RATE = True, 0.05")
    sweep = project.sweep(*WORDS, *NAMED, "seed=0,1", "sweep.workers=1")
    paused = project.train(*WORDS, *NAMED, "seed=1", "train.stop_at=4")
    project("resume", paused.id)
    assert paused.result["exact"]
    assert paused.digest == sweep.trials[1].digest
    logs = [(trial.path / "run.log").read_text() for trial in sweep.trials]
    weights, _, sums = zip(*(log.split("starts from")[1].split()[:3] for log in logs), strict=True)
    assert (len(set(weights)), len(set(sums))) == (2, 1)


def test_noise_that_a_module_maps_at_its_top_is_drawn_afresh_in_each_epoch(project):
    project.write("mine.py", AT_THE_TOP + "    DROPS, RATE = False, 1e-30")
    run = project.train(*WORDS, *NAMED, "train.log_every=3")
    assert len({loss for _, loss in run.curve("train/loss")}) == 3


def test_a_callbacks_file_is_not_code_even_if_another_run_wrote_it(project):
    saver = """
    BEST = "best.weights.h5"

    def saver():
        return callbacks.ModelCheckpoint(BEST, save_weights_only=True)
    """
    project.write("mine.py", CODE + saver)
    best = project.write("best.weights.h5", "an earlier run's")
    run = project.train(*WORDS, *NAMED, "hooks.saver._target_=mine.saver", "train.stop_at=1")
    best.write_text("a later run's")
    project("resume", run.id, "--current-code")
    assert run.result["exact"]


HOOK = """
    def watch(model):
        def hook(report):
            assert report.model is model
            note = f'{model.layers[0].name}\\napi_key = "sk-{"a1B2c3D4" * 5}"'
            (report.folder / f"{report.step}.txt").write_text(note)

        return hook
"""


def test_a_hook_is_made_from_its_trials_model_and_its_files_are_screened_artifacts(project):
    project.write("mine.py", CODE + HOOK)
    hook = "hooks.watch._target_=mine.watch"
    sweep = project.sweep(*WORDS, *NAMED, hook, "seed=0,1", "sweep.workers=1")
    assert sweep.statuses == ["finished"] * 2

    words = " ".join([*WORDS, "diagnostics.pictures=false id=one"])
    passing = f"import trialrun; trialrun.run({words!r}, model=net, data=data, hooks=[watch])"
    script(project, f"{CODE}{HOOK}\n    {passing}")
    run, client = project.run("one"), project.mlflow()
    (found,) = mlflow_runs(client, id=run.result["id"])
    name = f"files/{run.result['step']}.txt"
    sent = Path(client.download_artifacts(found.info.run_id, name, str(project.path))).read_text()
    assert sent.startswith("first\n")
    assert "a1B2c3D4" not in sent
    assert "a1B2c3D4" in (run.path / name).read_text()
