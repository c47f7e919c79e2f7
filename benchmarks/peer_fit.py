"""A work under Keras's `fit`, fed from memory and without metrics."""

import itertools
import json
import math
import sys
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.works import PARTS, WORKS
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import parse_overrides
from runner.core.source import Array, Batch, Context
from runner.factory.network import building, new_model
from runner.factory.parts import open_source

_MOST_BATCHES = 1000
_HOPELESS_SHARE = 0.5


def _go_loss(wanted: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    policy = tf.nn.softmax_cross_entropy_with_logits(wanted[:, :-1], outputs[:, :-1])
    return policy + tf.square(wanted[:, -1] - outputs[:, -1])


def _pair(batch: Batch) -> tuple[Array, Array]:
    if "outcomes" in batch:
        return batch["inputs"], np.concatenate([batch["targets"], batch["outcomes"][..., None]], -1)
    return batch["inputs"], batch["targets"]


class Peer:
    def __init__(self, name: str, words: list[str]) -> None:
        self.name, self.work = name, WORKS[name]
        self._settings = Config.new(Composer().compose(parse_overrides(words))).settings
        self._source = open_source(self._settings.data, Context(batch_size=64))

    def save_batches(self, file: str) -> None:
        stream = self._source.stream(step=0, batch_size=64, seed=0)
        inputs, targets = _pair(stream.take(min(self.work.steps, _MOST_BATCHES)))
        val_inputs, val_targets = _pair(next(self._source.batches("val", sys.maxsize)))
        np.savez(
            file, inputs=inputs, targets=targets, val_inputs=val_inputs, val_targets=val_targets
        )

    def fit(self, data: Any, part: int, parts: int, **tuning: Any) -> tuple[keras.Model, float]:
        with building(0, "float32"):
            model = new_model(self._settings, self._source.spec)
        loss = (
            _go_loss
            if self.name == "dual_net"
            else keras.losses.SparseCategoricalCrossentropy(True)
        )
        model.compile(keras.optimizers.Adam(), loss, **tuning)
        batches = tf.data.Dataset.from_tensor_slices((data["inputs"], data["targets"]))
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.time()))
        model.fit(
            batches.cache().repeat(),
            steps_per_epoch=part,
            epochs=parts,
            callbacks=[clock],
            verbose=0,
            shuffle=False,
        )
        return model, part * (parts - 1) / (ends[-1] - ends[0])

    def best_tuning(self, data: Any) -> dict[str, Any]:
        """XLA gets a look of a few steps first, since convolutions can be twenty times as slow."""
        plain, compiled = (self.fit(data, 2, 2, jit_compile=each)[1] for each in (False, True))
        is_hopeless = self.name in ("convnet", "dual_net") and compiled < _HOPELESS_SHARE * plain
        compiling = [False] if is_hopeless else [False, True]
        tunings = [
            {"steps_per_execution": steps, "jit_compile": jit}
            for steps, jit in itertools.product(self.work.steps_per_execution, compiling)
        ]
        part = math.lcm(*self.work.steps_per_execution)
        return max(tunings, key=lambda each: self.fit(data, part, 3, **each)[1])


def main() -> None:
    """The order is `prepare`, or JSON: `fit`'s tuning, its `threads`, and perhaps its `steps`."""
    order, name, file, *words = sys.argv[1:]
    if order == "prepare":
        (peer := Peer(name, words)).save_batches(file)
        print(json.dumps(peer.best_tuning(dict(np.load(file)))))
        return
    tuning = json.loads(order)
    within_ops, between_ops = tuning.pop("threads")
    tf.config.threading.set_intra_op_parallelism_threads(within_ops)
    tf.config.threading.set_inter_op_parallelism_threads(between_ops)
    peer, data = Peer(name, words), np.load(file)
    model, rate = peer.fit(data, tuning.pop("steps", peer.work.steps) // PARTS, PARTS, **tuning)
    outputs = [model(each) for each in np.array_split(data["val_inputs"], 8)]
    loss = np.mean(model.loss(data["val_targets"], tf.concat(outputs, 0)))
    print(json.dumps({"figure": rate, "loss": float(loss)}))


if __name__ == "__main__":
    main()
