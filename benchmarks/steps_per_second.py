"""The default model under trialrun and under plain `model.fit`, side by side.

    python -m benchmarks.steps_per_second

Both train the same network on the same examples, in turns, in this process. Each one's clock runs
from the end of its first fifth, so that neither pays for tracing. trialrun records to MLflow.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import keras

import trialrun
from data.digits import digits
from models.mlp import mlp
from runner.config.compose import Composer
from runner.record import journal

EPOCHS = 300
STEPS_PER_EPOCH = 20
WARM_EPOCHS = EPOCHS // 5
ROUNDS = 3


def with_trialrun(home: str, *, validate: bool) -> float:
    rare = [] if validate else [f"train.eval_every={EPOCHS * STEPS_PER_EPOCH}"]
    result = trialrun.run([f"home={home}", f"train.epochs={EPOCHS}", *rare])
    assert result.folder
    entries = journal.read(result.folder / "metrics.jsonl")
    times = {each.step: each.time for each in entries if "train/loss" in each.metrics}
    first, last = WARM_EPOCHS * STEPS_PER_EPOCH, result.step - 100
    return (last - first) / (times[last] - times[first])


def with_fit(*, validate: bool) -> float:
    settings = Composer().compose([])
    source = digits(**{key: value for key, value in settings["data"].items() if key[0] != "_"})
    model = mlp(
        source.spec, **{key: value for key, value in settings["model"].items() if key[0] != "_"}
    )
    train, val = (source.examples(source.rows[split]) for split in ("train", "val"))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, metrics=["accuracy"] if validate else None)
    times: list[float] = []
    model.fit(
        train["inputs"],
        train["targets"],
        batch_size=settings["train"]["batch_size"],
        epochs=EPOCHS // 3,
        validation_data=(val["inputs"], val["targets"]) if validate else None,
        callbacks=[
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.time()))
        ],
        verbose=0,
    )
    timed = times[len(times) // 5 :]
    return STEPS_PER_EPOCH * (len(timed) - 1) / (timed[-1] - timed[0])


def main() -> None:
    lines = []
    with tempfile.TemporaryDirectory() as home:
        for validate, label in ((True, "validating each epoch"), (False, "training alone")):
            sides: list[Callable[[], float]] = [
                partial(with_trialrun, home, validate=validate),
                partial(with_fit, validate=validate),
            ]
            rounds = [[side() for side in sides] for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            lines.append(
                f"{label}: trialrun {ours:,.0f}, fit {theirs:,.0f} steps/s, {ours / theirs:.1f}x"
            )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
