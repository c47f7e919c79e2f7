"""A script's call of `fit` that our engine does not take. Keras trains, and this follows it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from runner.artifacts.saving import weights_digest, write_folder
from runner.artifacts.signature import foreign_signature
from runner.config.objective import Objective
from runner.core.hook import Report
from runner.core.status import Status, Stop
from runner.keras_fit.callbacks import metric_name
from runner.keras_fit.fit_call import FitCall
from runner.run.stages.followed import Followed
from runner.run.stages.stage import StageStart
from runner.store.folder import SIGNATURE
from runner.store.result import Best, Result
from runner.store.stages import Stages
from runner.utils.files import write_text
from runner.utils.terminal import say, warn

KerasFit = Callable[..., keras.callbacks.History]


class KerasStage(Followed):
    """It has no checkpoints, so a resume trains it again, even if it had ended."""

    def __init__(
        self,
        start: StageStart,
        objective: Objective,
        obey: Callable[[Report], None],
        model: keras.Model,
    ) -> None:
        super().__init__(start, objective, obey)
        self._start, self._model = start, model
        self._scores: dict[str, Best] = {}
        """By the digest of each epoch's weights, since a callback or the script may go back."""

    def train(self, keras_fit: KerasFit, call: FitCall) -> keras.callbacks.History:
        callbacks, follower = call.callbacks, _Follower(self._start.first_step, self._note)
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks.callbacks.append(follower)
        else:
            callbacks = [*keras.tree.flatten(callbacks or []), follower]
        history = keras_fit(self._model, **vars(call.for_keras()) | {"callbacks": callbacks})
        start, digest = self._start, weights_digest(self._model)
        if start.ending and start.ending["weights"] != digest:
            warn(f"stage {start.number} ended with other weights than before the resume.")
            start.folder.update(exact=False)
        start.journal.commit()
        Stages(start.folder).write_ending(start.number, {"step": self.step, "weights": digest})
        return history

    def _note(self, step: int, metrics: dict[str, float]) -> None:
        if (value := metrics.get(self.objective.metric)) is not None:
            self._scores[weights_digest(self._model)] = Best(step=step, value=value)
        self.step = step
        if not self._start.ending:  # Otherwise all this is on record.
            self.record(Report(step, self._model, metrics))

    def adopt_weights(self) -> None:
        self.best = self._scores.get(weights_digest(self._model), Best(step=self.step))

    def finish(self, stop: Stop, best: Best) -> Result:
        folder, model = self._folder, self._model
        (folder.path / SIGNATURE).unlink(missing_ok=True)  # It is an earlier stage's.
        if stop.status is Status.FINISHED and getattr(model, "inputs", None):
            signature = foreign_signature(model)
            write_text(folder.path / SIGNATURE, signature.to_json())
            write_folder(model, signature, folder.path)
        elif stop.status is Status.FINISHED:
            say("No model is stored, since Keras trained it and it declares no inputs.")
        folder.update(weights_sha256=weights_digest(model))
        return super().finish(stop, best)


class _Follower(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, step: int, note: Callable[[int, dict[str, float]], None]) -> None:
        super().__init__()
        self._step = self._epoch_start = step
        self._note = note

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step = self._epoch_start + batch + 1
        self._note(self._step, {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start = self._step
        self._note(self._step, dict(_numbers_in(logs)))


def _numbers_in(logs: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in logs.items():
        with suppress(TypeError, ValueError):  # Text is for other callbacks.
            yield metric_name(name), float(np.mean(value))
