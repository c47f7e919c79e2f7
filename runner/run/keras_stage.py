"""A script's call of `fit` that our engine cannot take. Keras trains, and this follows it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from runner.artifacts.saving import weights_digest, write_folder
from runner.artifacts.signature import foreign_signature
from runner.config.objective import Objective
from runner.config.settings import Settings
from runner.core.hook import Report
from runner.core.state import State
from runner.core.status import Status, Stop
from runner.keras_fit.callbacks import metric_name
from runner.run.stage import Place
from runner.store.folder import SIGNATURE
from runner.store.result import Result
from runner.store.stages import Stages
from runner.utils.files import write_text
from runner.utils.terminal import warn


def find_inapplicable(settings: Settings) -> Iterator[str]:
    """The settings that only our engine can follow."""
    train, given = settings.train, settings.pinned.given
    names = ("steps", "l2", "clip_norm", "ema", "trainable", "init_from", "patience", "eval_every")
    yield from (f"train.{name}" for name in names if getattr(train, name))
    yield from (key for key in given if key.startswith(("decay", "task")))
    others = {
        "train.micro_batches": train.micro_batches > 1,
        "learner": settings.choices.get("learner") != "plain",
        "distill.teacher": settings.distill.teacher,
        "hooks": settings.hooks,
    }
    yield from (key for key, is_set in others.items() if is_set)


class KerasStage(keras.callbacks.Callback):  # type: ignore[misc]
    """It has no checkpoints, so a resume trains it again, even if it had ended."""

    metric_names: Sequence[str] = ()

    def __init__(
        self, place: Place, objective: Objective, follow: Callable[[Report], None]
    ) -> None:
        """`follow` is told of each step and each epoch, and raises to stop the run."""
        super().__init__()
        self._place, self._objective, self._follow = place, objective, follow
        self.step, self.score = place.first_step, None
        self._epoch_start, self._scores = self.step, dict[str, float | None]()
        self._weights: list[Any] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start = self.step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step = self._epoch_start + batch + 1
        self._report({})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = dict(_numbers_in(logs))
        self.score = metrics.get(self._objective.metric, self.score)
        self._scores[weights_digest(self.model)] = self.score
        self._report(metrics)

    def _report(self, metrics: dict[str, float]) -> None:
        if not self._place.ending:
            self._follow(Report(self.step, self.model, metrics))

    def on_train_end(self, logs: Any = None) -> None:
        place, digest = self._place, weights_digest(self.model)
        self._weights = self.model.get_weights()
        self.score = self._scores.get(digest, self.score)  # A callback may have gone back.
        if place.ending and place.ending["weights"] != digest:
            warn(f"stage {place.number} ended with other weights than before the resume.")
            place.folder.update(exact=False)
        place.journal.commit()
        ending = {"step": self.step, "weights": digest, "stage": {"is_keras": True}}
        Stages(place.folder).write_ending(place.number, ending)

    def progress(self) -> State:
        return {"step": self.step, "best": {"step": self.step, "value": self.score}}

    def finish(self, stop: Stop, best: State) -> Result:
        """End the run with this stage's model, and this score."""
        folder, model = self._place.folder, self.model
        if stop.status is Status.FINISHED and getattr(model, "inputs", None):
            model.set_weights(self._weights)
            signature = foreign_signature(model)
            write_text(folder.path / SIGNATURE, signature.to_json())
            write_folder(model, signature, folder.path)
        digest, metrics = weights_digest(model), self._place.journal.latest
        return folder.end(stop, weights_sha256=digest, best=best, step=self.step, metrics=metrics)


def _numbers_in(logs: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in logs.items():
        with suppress(TypeError, ValueError):  # Text is for other callbacks.
            yield metric_name(name), float(np.mean(value))
