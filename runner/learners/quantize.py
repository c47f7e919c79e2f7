import math
from functools import partial
from typing import Any, Literal

import keras
import tensorflow as tf

from runner.core.constraints import Count
from runner.learners import activations
from runner.learners.kernels import bits_for, list_by_weight, output_axis, straight_through
from runner.learners.learner import Bits, BitsByLayer, Learner, Plan, Sample
from runner.nn.keras_internals import all_layers

Range = Literal["tensor", "channel", "bucket"]


class Quantize(Learner):
    """Computes with kernels that are rounded to evenly spaced levels."""

    constrains = True

    def __init__(
        self,
        *,
        bits: BitsByLayer,
        activation_bits: Bits | None,
        per: Range,
        bucket_size: Count,
        spare_ends: bool,
    ) -> None:
        self._bits_for = partial(bits_for, bits=bits, spare_ends=spare_ends)
        self._activation_bits, self._per, self._bucket_size = activation_bits, per, bucket_size

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        notes = [
            f"bits, with a range for each {self._per}: "
            f"{list_by_weight(model, self._bits_for(model))}"
        ]
        if self._activation_bits is None:
            return {"notes": notes}
        ceilings = activations.ceilings(model, sample)
        notes.append(f"{self._activation_bits} bits after each of {len(ceilings)} ReLUs")
        return {"notes": notes, "ceilings": ceilings}

    def prepare(self, model: keras.Model, plan: Plan) -> keras.Model:
        if self._activation_bits is None:
            return model
        return activations.rounding(model, plan["ceilings"], self._activation_bits)

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        self._bits = self._bits_for(model)
        # An outer layer comes before those in it, so each weight is left with its own layer's.
        axes = {
            id(weight): output_axis(layer, weight)
            for layer in (model, *all_layers(model))
            for weight in layer.weights
        }
        self._axes = [axes[id(weight)] for weight in model.weights]
        return []

    def constrain(self, weights: list[Any]) -> list[Any]:
        return [
            straight_through(weight, self._round_kernel(weight, index))
            if index in self._bits
            else weight
            for index, weight in enumerate(weights)
        ]

    def _round_kernel(self, kernel: tf.Tensor, index: int) -> tf.Tensor:
        bits, axes = self._bits[index], list(range(len(kernel.shape)))
        if self._per == "channel":
            del axes[self._axes[index]]
        if self._per != "bucket":
            return _on_levels(kernel, bits, axes)
        size, flat = math.prod(kernel.shape), tf.reshape(kernel, [-1])
        padded = tf.concat([flat, tf.fill([-size % self._bucket_size], flat[-1])], 0)
        rounded = _on_levels(tf.reshape(padded, [-1, self._bucket_size]), bits, [1])
        return tf.reshape(tf.reshape(rounded, [-1])[:size], kernel.shape)


def _on_levels(values: tf.Tensor, bits: int, axes: list[int]) -> tf.Tensor:
    low = tf.reduce_min(values, axes, keepdims=True)
    spacing = (tf.reduce_max(values, axes, keepdims=True) - low + 1e-10) / (2**bits - 1)
    return tf.round((values - low) / spacing) * spacing + low
