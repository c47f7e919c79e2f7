"""Minigo's training examples: the planes `x`, the policy `pi` and the `outcome`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.source import Array, Batch
from runner.core.spec import Spec
from runner.errors import DataError
from runner.workloads.go.sgf import PLANES, Game

_FEATURES = {
    "x": tf.io.FixedLenFeature([], tf.string),
    "pi": tf.io.FixedLenFeature([], tf.string),
    "outcome": tf.io.FixedLenFeature([], tf.float32),
}


def spec_for(size: int) -> Spec:
    """The outputs are a logit for each point, one for a pass, and the value."""
    return Spec(input_shape=(size, size, PLANES), outputs=size * size + 2, target="go")


def serialise_game(game: Game) -> Iterator[bytes]:
    points = game.positions.shape[1] ** 2 + 1
    for position, move in zip(game.positions, game.moves, strict=False):
        example = tf.train.Example()
        features = example.features.feature
        features["x"].bytes_list.value.append(position.tobytes())
        features["pi"].bytes_list.value.append((np.arange(points) == move).astype("<f4").tobytes())
        features["outcome"].float_list.value.append(game.outcome)
        yield example.SerializeToString(deterministic=True)


def parse_records(records: Sequence[bytes], index: Array | None = None) -> Batch:
    try:
        features = tf.io.parse_example(list(records), _FEATURES)
    except tf.errors.InvalidArgumentError as error:
        raise DataError("these are not Minigo's examples, with x, pi and outcome") from error
    found = {name: values.numpy() for name, values in features.items()}
    size = math.isqrt(len(found["x"][0]) // PLANES)
    lengths = {(len(x), len(pi)) for x, pi in zip(found["x"], found["pi"], strict=True)}
    if lengths != {(size * size * PLANES, 4 * (size * size + 1))} or not size:
        raise DataError(f"x and pi are not those of one board with {PLANES} planes")
    planes = np.frombuffer(b"".join(found["x"]), np.uint8).reshape(-1, size, size, PLANES)
    return {
        "inputs": planes.astype(np.float32),
        "targets": np.frombuffer(b"".join(found["pi"]), "<f4").reshape(len(records), -1),
        "outcomes": found["outcome"],
    }


def continues(earlier: Array, later: Array) -> Array:
    """Whether each later position follows the earlier one in a game: its past is the other's."""
    past, before = later[..., 2:-1], earlier[..., :-3]
    swapped = before[..., np.arange(before.shape[-1]) ^ 1]
    return np.asarray((past == swapped).all((1, 2, 3)) | (past == before).all((1, 2, 3)))


def random_symmetry(batch: dict[str, Any], seed: tf.Tensor) -> dict[str, Any]:
    """Rotate or flip each example at random, its planes and its policy alike."""
    count, size = batch["inputs"].shape[:2]
    grid = np.arange(size * size).reshape(size, size)
    orders = [np.rot90(side, turns).ravel() for side in (grid, grid.T) for turns in range(4)]
    with_pass = np.column_stack([orders, np.full(len(orders), size * size)]).astype(np.int32)
    drawn = tf.random.stateless_uniform([count], seed, 0, len(orders), tf.int32)
    order, points = tf.gather(with_pass, drawn), tf.reshape(batch["inputs"], [count, -1, PLANES])
    planes = tf.gather(points, order[:, :-1], batch_dims=1)
    return batch | {
        "inputs": tf.reshape(planes, batch["inputs"].shape),
        "targets": tf.gather(batch["targets"], order, batch_dims=1),
    }
