import math
from typing import Any, Literal

import keras
import tensorflow as tf

from runner.constraints import Count
from runner.learners import activations
from runner.learners.kernels import for_each, kernels_of, straight_through
from runner.learners.learner import Bits, BitsByLayer, Learner, Plan, Sample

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
        self._bits, self._activation_bits, self._spare_ends = bits, activation_bits, spare_ends
        self._per, self._bucket_size = per, bucket_size

    def _bits_for(self, model: keras.Model) -> dict[int, int]:
        return for_each(kernels_of(model, spare_ends=self._spare_ends), self._bits, "learner.bits")

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        each = (
            f"{model.weights[place].path} {bits}" for place, bits in self._bits_for(model).items()
        )
        notes = [f"bits, with a range for each {self._per}: {', '.join(each)}"]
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
        self._by_place = self._bits_for(model)
        return []

    def constrained(self, weights: list[Any]) -> list[Any]:
        return [
            straight_through(each, quantized(each, bits, self._per, self._bucket_size))
            if (bits := self._by_place.get(place))
            else each
            for place, each in enumerate(weights)
        ]


def quantized(kernel: tf.Tensor, bits: int, per: Range, bucket_size: int) -> tf.Tensor:
    if per != "bucket":
        axes = list(range(len(kernel.shape) - (per == "channel")))
        return _on_levels(kernel, bits, axes)
    size, flat = math.prod(kernel.shape), tf.reshape(kernel, [-1])
    padded = tf.concat([flat, tf.fill([-size % bucket_size], flat[-1])], 0)
    rounded = _on_levels(tf.reshape(padded, [-1, bucket_size]), bits, [1])
    return tf.reshape(tf.reshape(rounded, [-1])[:size], kernel.shape)


def _on_levels(values: tf.Tensor, bits: int, axes: list[int]) -> tf.Tensor:
    low = tf.reduce_min(values, axes, keepdims=True)
    gap = (tf.reduce_max(values, axes, keepdims=True) - low + 1e-10) / (2**bits - 1)
    return tf.round((values - low) / gap) * gap + low
