from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.constraints import Count
from runner.core.source import Array
from runner.learners.kernels import bits_for, list_by_weight, straight_through
from runner.learners.learner import BitsByLayer, Learner, Plan, Sample
from runner.nn.variables import values_of, variables_like

_ROUNDS = 20


class Cluster(Learner):
    """Computes with each weight's nearest value in a codebook, which follows the weights."""

    constrains = True

    def __init__(self, *, bits: BitsByLayer, every: Count, spare_ends: bool) -> None:
        self._bits_for = partial(bits_for, bits=bits, spare_ends=spare_ends)
        self.update_every = every

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        return {"notes": [f"bits: {list_by_weight(model, self._bits_for(model))}"]}

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        bits = self._bits_for(model)
        self._kernels = [model.weights[index] for index in bits]
        first = [
            refit_codebook(np.quantile(values, np.arange(1, 2**width + 1) / (2**width + 1)), values)
            for values, width in zip(self._nonzero_values(), bits.values(), strict=True)
        ]
        self._codebooks = dict(zip(bits, variables_like(first), strict=True))
        return list(self._codebooks.values())

    def _nonzero_values(self) -> list[Array]:
        """A pruned kernel's zeros would take up most of its codebook."""
        return [one[one != 0] if one.any() else one for one in values_of(self._kernels)]

    def constrain(self, weights: list[Any]) -> list[Any]:
        return [
            straight_through(weight, _nearest(self._codebooks[index], weight))
            if index in self._codebooks
            else weight
            for index, weight in enumerate(weights)
        ]

    def update(self, step: int) -> None:
        kernels = self._nonzero_values()
        for codebook, values in zip(self._codebooks.values(), kernels, strict=True):
            codebook.assign(refit_codebook(values_of([codebook])[0], values))


def refit_codebook(codebook: Array, weights: Array) -> Array:
    """Refit the codebook by k-means, which in one dimension needs only running sums."""
    ordered = np.sort(weights, axis=None)
    sums = np.concatenate([[0], np.cumsum(ordered, dtype=np.float64)])
    for _ in range(_ROUNDS):
        borders = ((codebook[1:] + codebook[:-1]) / 2).astype(ordered.dtype)
        cuts = np.concatenate([[0], np.searchsorted(ordered, borders), [len(ordered)]])
        counts = np.diff(cuts)
        codebook = np.sort(np.where(counts, np.diff(sums[cuts]) / np.maximum(counts, 1), codebook))
    return codebook.astype(np.float32)


def _nearest(variable: tf.Variable, weights: tf.Tensor) -> tf.Tensor:
    codebook = tf.convert_to_tensor(variable)
    indices = tf.searchsorted((codebook[1:] + codebook[:-1]) / 2, tf.reshape(weights, [-1]))
    return tf.reshape(tf.gather(codebook, indices), weights.shape)
