"""The usual way to sweep, tuned in its own favour: Hydra, Joblib, `model.fit` and MLflow.

It does the work that trialrun does for a trial: it trains, validates every 200 steps, keeps and
saves the best model, and records parameters and metrics. Each trial uses one thread, 200 steps for
each graph call, and one batched write to MLflow.
"""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore

EVAL_EVERY = 200


@dataclass
class Settings:
    home: str = "${oc.env:PEER_HOME}"
    lr: float = 1e-3
    seed: int = 0
    steps: int = 2000
    xla: bool = False


ConfigStore.instance().store("peer", Settings)


def train(settings: Settings) -> None:
    import keras
    import tensorflow as tf
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    from data.digits import digits
    from models.mlp import mlp

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(settings.seed)
    source = digits(val_fraction=0.15, test_fraction=0.15, split_seed=0)
    train, val = (source.examples(source.rows[split]) for split in ("train", "val"))
    examples = tf.data.Dataset.from_tensor_slices((train["inputs"], train["targets"]))
    batches = examples.shuffle(len(examples)).repeat().batch(64, drop_remainder=True).prefetch(8)
    whole_val = tf.data.Dataset.from_tensors((val["inputs"], val["targets"]))

    model = mlp(source.spec, widths=[64], activation="relu", dropout=0)
    model.compile(
        keras.optimizers.Adam(settings.lr),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=EVAL_EVERY,
        jit_compile=settings.xla,
    )
    keep_best = keras.callbacks.EarlyStopping(patience=sys.maxsize, restore_best_weights=True)
    history = model.fit(
        batches,
        steps_per_epoch=EVAL_EVERY,
        epochs=settings.steps // EVAL_EVERY,
        validation_data=whole_val,
        callbacks=[keep_best],
        verbose=0,
    ).history
    stem = Path(settings.home) / f"{settings.lr}-{settings.seed}"
    model.save(f"{stem}.keras")
    Path(f"{stem}.loss").write_text(str(min(history["val_loss"])))

    client = MlflowClient(f"sqlite:///{settings.home}/mlflow.db")
    run_id, now = client.create_run("0").info.run_id, int(1000 * time.time())
    metrics = [
        Metric(name, value, now, EVAL_EVERY * epoch)
        for name, values in history.items()
        for epoch, value in enumerate(values, 1)
    ]
    client.log_batch(
        run_id, metrics, [Param("lr", str(settings.lr)), Param("seed", str(settings.seed))]
    )
    client.set_terminated(run_id)


def create_store() -> None:
    """Before the workers start, or they would race to do it."""
    from mlflow import MlflowClient

    MlflowClient(f"sqlite:///{os.environ['PEER_HOME']}/mlflow.db").get_experiment("0")


@hydra.main(None, "peer", "1.3")
def trial(settings: Settings) -> None:
    train(settings)


if __name__ == "__main__":
    create_store()
    trial()
