"""Random changes to a batch of images, in the graph."""

from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

Flip = Literal["horizontal", "vertical", "both"]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    flip: Flip | None = None
    crop: float = 0.0
    """The largest fraction of each side that is cut off before the rest is stretched back."""
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    with_masks: bool = False

    def __bool__(self) -> bool:
        return any((self.flip, self.crop, self.brightness, self.contrast, self.saturation))

    def __call__(self, batch: dict[str, Any], seed: tf.Tensor) -> dict[str, Any]:
        images = batch["inputs"]
        draws = iter(tf.unstack(tf.random.stateless_uniform([9, images.shape[0], 1], seed)))
        changed: dict[str, tf.Tensor] = {}
        for axis, flip in ((1, "vertical"), (2, "horizontal")):
            coordinates = self._coordinates(
                images.shape[axis], flip, next(draws), next(draws), next(draws)
            )
            if coordinates is not None:
                images = _resample(images, coordinates, axis)
                if self.with_masks:
                    masks = changed.get("targets", batch["targets"])
                    changed["targets"] = _gather(masks, tf.round(coordinates), axis)
        factors = (2 * draw[:, :, None, None] - 1 for draw in draws)
        for amount, axes in ((self.saturation, [3]), (self.contrast, [1, 2, 3])):
            factor = 1 + amount * next(factors)
            if amount:
                centre = tf.reduce_mean(images, axes, keepdims=True)
                images = centre + factor * (images - centre)
        images = tf.clip_by_value(images + self.brightness * next(factors), 0, 1)
        return batch | changed | {"inputs": images}

    def _coordinates(
        self, length: int, flip: str, cut: tf.Tensor, offset: tf.Tensor, coin: tf.Tensor
    ) -> tf.Tensor | None:
        """For each image, where along one axis each new pixel comes from."""
        flips = self.flip in (flip, "both")
        if not (flips or self.crop):
            return None
        cut *= self.crop
        coordinates = tf.range(length, dtype=tf.float32) * (1 - cut) + offset * cut * (length - 1)
        return tf.where(coin < 0.5, coordinates[:, ::-1], coordinates) if flips else coordinates


def _gather(values: tf.Tensor, coordinates: tf.Tensor, axis: int) -> tf.Tensor:
    whole = tf.minimum(tf.cast(coordinates, tf.int32), values.shape[axis] - 1)
    return tf.gather(values, whole, axis=axis, batch_dims=1)


def _resample(images: tf.Tensor, coordinates: tf.Tensor, axis: int) -> tf.Tensor:
    low = tf.floor(coordinates)
    weight = tf.expand_dims(coordinates - low, 3 - axis)[..., None]
    return (1 - weight) * _gather(images, low, axis) + weight * _gather(images, low + 1, axis)
