"""One trial the usual way, tuned in its own favour, and a sweep of them under Hydra and Joblib.

It does the work that trialrun does for a trial: it trains, validates every 200 steps, keeps and
saves the best model, and records parameters and metrics. Each trial uses one thread, 200 steps for
each execution, batches that are ready in memory, and one batched write to MLflow. A process loads
the data and opens MLflow once.
"""

import gc
import os
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore

from benchmarks.sweep_works import BATCH_SIZE, EVAL_EVERY, STEPS, SWEEPS


@dataclass
class Settings:
    work: str = "own32"
    number: int = 0
    xla: bool = False


ConfigStore.instance().store("peer", Settings)


@cache
def splits() -> tuple[Any, Any]:
    gc.disable()  # It would only slow the imports down.
    import keras  # noqa: F401
    import tensorflow as tf

    from data.digits import digits
    from runner.core.source import Context

    gc.freeze()
    gc.enable()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    source = digits(Context(), val_fraction=0.15, test_fraction=0.15, split_seed=0)
    train, val = (source.examples(source.rows[split]) for split in ("train", "val"))
    return train, tf.data.Dataset.from_tensors((val["inputs"], val["targets"]))


@cache
def _mlflow() -> Any:
    from filelock import FileLock
    from mlflow import MlflowClient

    home = os.environ["PEER_HOME"]
    with FileLock(f"{home}/mlflow.lock"):  # The first to come creates the tables.
        return MlflowClient(f"sqlite:///{home}/mlflow.db")


def train(work: str, number: int, *, xla: bool = False) -> float:
    """Return the best validation loss."""
    examples, whole_val = splits()
    import keras
    import numpy as np
    import tensorflow as tf

    from benchmarks import users_model

    point = SWEEPS[work].points[number]
    keras.utils.set_random_seed(point.seed)
    count, wanted = len(examples["targets"]), STEPS * BATCH_SIZE
    epochs = [np.random.permutation(count) for _ in range(wanted // count + 1)]
    rows = np.concatenate(epochs)[:wanted].reshape(STEPS, BATCH_SIZE)
    batches = tf.data.Dataset.from_tensor_slices(
        (examples["inputs"][rows], examples["targets"][rows])
    )

    model = getattr(users_model, SWEEPS[work].model)(point.width, point.dropout)
    model.compile(
        keras.optimizers.Adam(point.lr),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=EVAL_EVERY,
        jit_compile=xla,
    )
    keep_best = keras.callbacks.EarlyStopping(patience=sys.maxsize, restore_best_weights=True)
    history = model.fit(
        batches.repeat(),
        steps_per_epoch=EVAL_EVERY,
        epochs=STEPS // EVAL_EVERY,
        validation_data=whole_val,
        callbacks=[keep_best],
        shuffle=False,
        verbose=0,
    ).history
    stem, best = Path(os.environ["PEER_HOME"], str(number)), float(min(history["val_loss"]))
    model.save(f"{stem}.keras")
    Path(f"{stem}.loss").write_text(str(best))
    _record(point._asdict(), history)
    return best


def _record(parameters: dict[str, Any], history: dict[str, list[float]]) -> None:
    from mlflow.entities import Metric, Param

    client = _mlflow()
    run_id, now = client.create_run("0").info.run_id, int(1000 * time.time())
    metrics = [
        Metric(name, value, now, EVAL_EVERY * epoch)
        for name, values in history.items()
        for epoch, value in enumerate(values, 1)
    ]
    client.log_batch(run_id, metrics, [Param(key, str(value)) for key, value in parameters.items()])
    client.set_terminated(run_id)


@hydra.main(None, "peer", "1.3")
def trial(settings: Settings) -> None:
    # By its name, or Joblib would send each job a copy of this module with empty caches.
    from benchmarks import peer_sweep

    peer_sweep.train(settings.work, settings.number, xla=settings.xla)


if __name__ == "__main__":
    trial()
