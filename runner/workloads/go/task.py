from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from runner.core.constraints import NonNegative
from runner.core.source import Array
from runner.core.spec import Spec, TargetKind
from runner.core.task import Prediction, TaskExtras, Tensors
from runner.serving.outputs import probabilities
from runner.tasks.probabilistic import require_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BOARDS = 4


class PolicyAndValue(TaskExtras):
    """The next move and the winner. The model gives the policy's logits, and then the value."""

    target: ClassVar[TargetKind] = "go"
    terms: Sequence[str] = ("policy_loss", "value_loss")
    metrics: Sequence[str] = (
        *("policy_loss", "policy_accuracy", "policy_top3_accuracy", "policy_entropy"),
        *("policy_confidence", "value_mse", "value_confidence"),
    )

    def __init__(self, spec: Spec, *, value_weight: NonNegative = 1.0) -> None:
        require_target(spec, self.target)
        self.output_shape, self._value_weight = spec.output_shape, value_weight

    @property
    def decoding(self) -> dict[str, Any]:
        return {"kind": "go"}

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs[:, :-1]

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        squared_error = tf.square(outputs[:, -1] - batch["outcomes"])
        return {
            "policy_loss": tf.nn.softmax_cross_entropy_with_logits(
                batch["targets"], outputs[:, :-1]
            ),
            "value_loss": self._value_weight * squared_error,
        }

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        means = np.concatenate(list(map(self._by_example, predictions))).mean(0, np.float64)
        return dict(zip(self.metrics, means.tolist(), strict=True))

    def _by_example(self, prediction: Prediction) -> Array:
        batch, outputs, _ = prediction
        logits, values = outputs[:, :-1], outputs[:, -1]
        # In this form they are finite even where a probability is 0.
        logs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        ranked, played = np.argsort(-logits, kind="stable"), batch["targets"].argmax(-1)[:, None]
        columns = (
            -(batch["targets"] * logs).sum(-1),
            (ranked[:, :1] == played).any(-1),
            (ranked[:, :3] == played).any(-1),
            -(np.exp(logs) * logs).sum(-1),
            np.exp(logs).max(-1),
            np.square(values - batch["outcomes"]),
            np.abs(values),
        )
        return np.stack(columns, 1)

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        from matplotlib.figure import Figure

        batch, outputs, _ = next(iter(predictions))
        figure = Figure((3 * _BOARDS, 3.7), layout="constrained")
        figure.suptitle("The policy in red, and the move that was played as a cross")
        rows = np.linspace(0, len(outputs) - 1, _BOARDS + 2).astype(int)[1:-1]
        for axes, row in zip(figure.subplots(1, _BOARDS), rows, strict=True):
            planes, size = batch["inputs"][row], batch["inputs"].shape[1]
            probs = probabilities(outputs[row, :-1], self.decoding)[:-1].reshape(size, size)
            axes.imshow(probs, cmap="Reds", vmin=0, vmax=max(0.1, probs.max()))
            sides = ("black", "white") if planes[0, 0, -1] else ("white", "black")
            for plane, colour in enumerate(sides):
                axes.scatter(
                    *np.nonzero(planes[..., plane].T), (165 / size) ** 2, colour, edgecolors="black"
                )
            if (played := batch["targets"][row].argmax()) < size * size:
                axes.scatter(played % size, played // size, 70, "tab:blue", marker="x")
            axes.set(
                xticks=[], yticks=[], title=f"{sides[0]} to move, value {outputs[row, -1]:+.2f}"
            )
            axes.spines[:].set_visible(True)
        return {"policy": figure}
