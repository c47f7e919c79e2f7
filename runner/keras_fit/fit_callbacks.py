"""The callbacks of a script's call of `fit`, with its epochs, progress bar and `History`."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import callbacks as stock

from runner.core.hook import Report
from runner.core.state import State
from runner.core.status import Stop
from runner.keras_fit.callback_files import output_paths
from runner.keras_fit.callbacks import Keep, KerasCallbacks
from runner.keras_fit.fit_call import FitCall


class FitCallbacks(KerasCallbacks):
    """The run's model is the one that `fit` leaves, whatever the objective was before."""

    def __init__(self, call: FitCall, *arguments: Any, **options: Any) -> None:
        self._fit, self._first_epoch = call, call.initial_epoch
        super().__init__(*arguments, **options)
        epochs = self._first_epoch + self._params["epochs"]
        self._params = {"verbose": call.verbose, "epochs": epochs}
        self._bars = [key for key, cb in self._callbacks.items() if type(cb) is stock.ProgbarLogger]
        self.ending: State | None = None
        """The state of the trainer and the callbacks as `fit` returns."""

    def _choose(self, given: Mapping[str, stock.Callback]) -> dict[str, stock.Callback]:
        own = keras.tree.flatten(self._fit.callbacks or [])
        listed = stock.CallbackList(own, add_history=True, add_progbar=self._fit.verbose != 0)
        return {**given, **{f"callbacks[{at}]": cb for at, cb in enumerate(listed.callbacks)}}

    def check(self, scores: Sequence[str]) -> None:
        """A callback says for itself if it misses a metric."""

    def after(self, report: Report) -> Stop | None:
        stop = super().after(report)
        batch = (report.stage_step - 1) % self._epoch
        if self._fit.verbose in (1, "auto") and batch + 1 < self._epoch:
            for key in self._bars:
                self._callbacks[key].on_train_batch_end(batch, self._logs())
        return stop

    def wrap_evaluation(self, evaluation: Callable[[Report], None]) -> Callable[[Report], None]:
        hook, frequency = super().wrap_evaluation(evaluation), self._fit.validation_freq

        def if_asked(report: Report) -> None:
            epoch = self._epoch_of(report) + 1
            is_asked = epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency
            if is_asked or not (report.is_last or report.stage_step % self._epoch == 0):
                hook(report)

        return if_asked

    def _start(self) -> None:
        """What they print at the start, a resumed stage has printed before."""
        with redirect_stdout(io.StringIO()) if self._saved_states else nullcontext():
            self._restore_files(self._saved_states or {})
            super()._start()

    def _get_states(self) -> State:
        """With their files, which the script may overwrite, as in its next fold."""
        states = super()._get_states()
        for key, file in self._files().items():
            if file.is_file():
                states[key]["file"] = np.fromfile(file, np.uint8)
        return states

    def _restore_files(self, states: State) -> None:
        for key, file in self._files().items():
            content = states.get(key, {}).get("file")
            if content is not None and not (file.is_file() and file.read_bytes() == content.data):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)

    def _files(self) -> dict[str, Path]:
        callbacks = self._callbacks.items()
        return {key: Path(path) for key, cb in callbacks for path in output_paths(cb).values()}

    def _end_training(self) -> None:
        engine = self._trainer.engine
        if isinstance(optimizer := self._model.optimizer, keras.Optimizer) and optimizer.built:
            optimizer.finalize_variable_values(self._model.trainable_weights)
            engine.refresh_eval_weights()
        super()._end_training()
        self.ending = {"trainer": self._recompiler.get_state(), "callbacks": self._get_states()}

    def _keep_last(self, report: Report, keep: Keep) -> None:
        keep(report.step, is_scored=True)

    def restore_ending(self, ending: State) -> stock.History:
        """Leave the model, the optimizer and the callbacks as `fit` would, calling none of them."""
        self._attach()
        self._restore_files(ending["callbacks"])
        self._recompiler.set_state(ending["trainer"])
        for key, state in self._states.items():
            state.set(ending["callbacks"].get(key, {}))
        histories = [cb for cb in self._callbacks.values() if isinstance(cb, stock.History)]
        self._model.history = histories[-1]
        return histories[-1]
