"""Evaluation, a callback on each batch, predicting and serving, each beside Keras."""

import os
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trialrun
from benchmarks.turns import output_of
from runner.utils.environment import prepare_environment

_FEATURES, _CLASSES, _BATCH, _STEPS, _EPOCHS = 64, 10, 64, 100, 4
_FEW, _MANY = 256, 20_000
_KERAS_SCRIPT = """
import sys, keras, numpy, pandas
found = keras.saving.load_model(sys.argv[1]).predict(numpy.load(sys.argv[2]), 256, verbose=0)
pandas.DataFrame(found).assign(prediction=found.argmax(1)).to_csv(sys.argv[3], index=False)
"""

Clock = Callable[[], float]


def _examples(count: int) -> tuple[Any, Any]:
    x = np.random.default_rng(count).normal(size=(count, _FEATURES)).astype(np.float32)
    return x, x[:, :_CLASSES].argmax(1)


def _model() -> Any:
    import keras

    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(_CLASSES, "softmax")]
    model = keras.Sequential([keras.Input([_FEATURES]), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def _time_training(train: Callable[[Any], object], clock: Clock) -> tuple[float, float]:
    """The median seconds of a step that a callback watches, and of an evaluation."""
    import keras

    steps: list[float] = []
    tests: list[float] = []

    class Watcher(keras.callbacks.Callback):  # type: ignore[misc]
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            steps.append(clock())

        def on_test_begin(self, logs: Any = None) -> None:
            tests.append(clock())

        def on_test_end(self, logs: Any = None) -> None:
            tests[-1] = clock() - tests[-1]

    train(Watcher())
    return float(np.median(np.diff(steps))), statistics.median(tests[1:])


def _time_calls(predict: Callable[[Any], object], sizes: list[int], clock: Clock) -> float:
    """The mean seconds of a call, after a first one."""
    inputs = [_examples(size)[0] for size in sizes]
    predict(inputs[0])
    started = clock()
    for each in inputs:
        predict(each)
    return (clock() - started) / len(inputs)


def _show(path: str, ours: float, theirs: float) -> None:
    print(
        f"  {path:<52}{1e3 * ours:>10,.2f}{1e3 * theirs:>10,.2f}{theirs / ours:>9.2f}x", flush=True
    )


def _compare_training(home: Path, count: int, clock: Clock) -> None:
    train, val = _examples(_STEPS * _BATCH), _examples(count)
    words = [f"home={home}", "name=paths", f"id=val{count}", f"tracking.register=val{count}"]
    words += [f"train.epochs={_EPOCHS}", f"train.batch_size={_BATCH}", "data.test_fraction=0"]
    run = partial(trialrun.run, words, model=_model(), data={"train": train, "val": val})
    fit = partial(_model().fit, *train, _BATCH, _EPOCHS, verbose=0, validation_data=val)
    ours = _time_training(lambda watcher: run(hooks=[watcher]), clock)
    theirs = _time_training(lambda watcher: fit(callbacks=[watcher]), clock)
    if count == _FEW:
        _show("A step, with a callback on each batch", ours[0], theirs[0])
    _show(f"Evaluating {count:,} rows", ours[1], theirs[1])


def _compare_predicting(home: Path, clock: Clock) -> None:
    """Keras has its faster way: `predict_on_batch`, or `predict` in batches of 256."""
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{home}/mlflow.db")
    loaded = trialrun.load(f"val{_FEW}", home=home)
    served = mlflow.pyfunc.load_model(f"models:/val{_FEW}/latest")
    inputs = {"1 row": [1] * 50, "1 to 50 rows": [*range(1, 51)], f"{_MANY:,} rows": [_MANY] * 3}
    for name, sizes in inputs.items():
        model = _model()
        predict = partial(model.predict, batch_size=256, verbose=0)
        theirs = _time_calls(predict if _MANY in sizes else model.predict_on_batch, sizes, clock)
        _show(f"`load(...).predict` of {name}", _time_calls(loaded.predict, sizes, clock), theirs)
        _show(f"The logged model on {name}", _time_calls(served.predict, sizes, clock), theirs)


def _compare_commands(home: Path) -> None:
    arrays, stored = home / "x.npy", home / "model.keras"
    _model().save(stored)
    for count in (1, _MANY):
        output = home / f"{count}.csv"
        np.save(arrays, _examples(count)[0])
        ours = ["run.py", "predict", f"val{_FEW}", arrays, "--home", home, "--output", output]
        times = [time.perf_counter()]
        for words in (ours, ["-c", _KERAS_SCRIPT, stored, arrays, output]):
            output_of([sys.executable, *words])
            times.append(time.perf_counter())
        _show(f"`trialrun predict` of {count:,}, and a script", *np.diff(times))


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.paths", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, and skip the commands")
    is_by_cpu = parser.parse_args().cpu
    clock = time.process_time if is_by_cpu else time.perf_counter
    prepare_environment()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    print(f"  {'Milliseconds':<52}{'trialrun':>10}{'Keras':>10}{'speed-up':>10}")
    with tempfile.TemporaryDirectory() as home:
        for count in (_FEW, _MANY):
            _compare_training(Path(home), count, clock)
        _compare_predicting(Path(home), clock)
        if not is_by_cpu:
            _compare_commands(Path(home))


if __name__ == "__main__":
    main()
