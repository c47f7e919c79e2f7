import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from runner.core.constraints import Count, CountOrZero
from runner.core.source import Source, Split
from runner.core.spec import Spec, TargetKind
from runner.core.task import Prediction
from runner.tasks.classification import Classification
from runner.workloads.bytes.generating import Generator, can_generate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PROMPT_BYTES = 16


class NextByte(Classification):
    """Predicting each byte from those before it. Training keeps RNN state between batches."""

    target: ClassVar[TargetKind] = "bytes"
    metrics: Sequence[str] = ("bits_per_byte", "accuracy")
    stateful_rnn = True

    def __init__(
        self,
        spec: Spec,
        *,
        sample_length: CountOrZero = 200,
        sample_top: Count = 10,
        beside_truth: bool = False,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(spec, from_logits=from_logits)
        self._length, self._top, self._beside_truth = sample_length, sample_top, beside_truth

    def _over_positions(self, losses: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(losses, 1)

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        rows = [
            (
                prediction.losses,
                (self._predicted_classes(prediction) == prediction.batch["targets"]).mean(1),
            )
            for prediction in predictions
        ]
        nats, accuracy = np.hstack(rows).mean(1, np.float64).tolist()
        return {"bits_per_byte": nats / math.log(2), "accuracy": accuracy}

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        return {}

    def sampler(
        self, model: keras.Model, weights: Sequence[Any], source: Source
    ) -> Callable[[int], str] | None:
        if not (self._length and can_generate(model)):
            return None
        generator = Generator(model, weights, self.logits, self._top, temperature=1.0)
        split: Split = "val" if source.size("val") else "train"
        truth = next(source.batches(split, 1))["inputs"][:, : _PROMPT_BYTES + self._length]
        prompt = truth[:, :_PROMPT_BYTES]

        def sample(step: int) -> str:
            made = _readable(generator(prompt, prompt.shape[1] + self._length, (0, step))[0])
            return (
                f"{made}\n--- the true bytes ---\n{_readable(truth[0])}"
                if self._beside_truth
                else made
            )

        return sample


def _readable(values: Any) -> str:
    """With escapes for whatever would upset a terminal."""
    text = bytes(values.tolist()).decode(errors="backslashreplace")
    return "".join(
        char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text
    )
