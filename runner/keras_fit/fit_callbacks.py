"""The callbacks of a script's call of `fit`, with its epochs, progress bar and `History`."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout
from typing import Any

import keras
from keras import callbacks as stock

from runner.core.hook import Report
from runner.core.state import State
from runner.core.status import Status, Stop
from runner.keras_fit.callback_files import CallbackFiles
from runner.keras_fit.callbacks import Keep, KerasCallbacks, Logs, Training
from runner.keras_fit.fit_call import FitCall
from runner.scripts.path_internals import announcing_writes
from runner.store.inputs import noting_writes
from runner.utils.terminal import warn


class FitCallbacks(KerasCallbacks):
    """The run's model is the one that `fit` leaves, whatever the objective was before."""

    def __init__(
        self, training: Training, hooks: Mapping[str, stock.Callback], call: FitCall
    ) -> None:
        own = keras.tree.flatten(call.callbacks or [])
        listed = stock.CallbackList(own, add_history=True, add_progbar=call.verbose != 0)
        callbacks = {**hooks, **{f"callbacks[{at}]": cb for at, cb in enumerate(listed.callbacks)}}
        super().__init__(training, callbacks, first_epoch=call.initial_epoch, verbose=call.verbose)
        self._files, self._patches = CallbackFiles(callbacks, self._copies), ExitStack()
        self._frequency, self._has_diverged = call.validation_freq, False
        bars = [cb for cb in callbacks.values() if type(cb) is stock.ProgbarLogger]
        self._bars = bars if call.verbose in (1, "auto") else []
        self.ending: State | None = None
        """The state of the trainer and the callbacks as `fit` returns."""

    def after(self, report: Report) -> Stop | None:
        stop = super().after(report)
        batch = (report.stage_step - 1) % self._epoch
        if report.stop and report.stop.status is Status.DIVERGED:
            self._tell_of_divergence(report, report.stop.reason)
        elif batch + 1 < self._epoch:
            for bar in self._bars:
                bar.on_train_batch_end(batch, self._logs())
        return stop

    def _tell_of_divergence(self, report: Report, reason: str) -> None:
        """If a callback stops at the bad batch, as `TerminateOnNaN` does, only this call ends."""
        keys = [
            key
            for key, callback in self._callbacks.items()
            if key in self.by_batch or isinstance(callback, stock.TerminateOnNaN)
        ]
        self._has_diverged, batch = True, report.stage_step % self._epoch
        self._call("on_train_batch_end", batch, self._epoch_logs({}), only=keys)
        if self._model.stop_training:
            report.stop = Stop(f"{reason}, so {self._stopped_by} stopped training")

    def _epoch_logs(self, scores: Logs) -> Logs:
        """The bad step was not applied. Under Keras it is, and a script looks for its NaN."""
        logs = super()._epoch_logs(scores)
        if not self._has_diverged:
            return logs
        logs = dict.fromkeys(sorted(self._log_names()), math.nan) | logs
        return logs | {name: math.nan for name in logs if name.endswith("loss")}

    def _epoch_of(self, report: Report) -> int:
        """The bad step may have been the first of its epoch."""
        return self._first_epoch + (report.stage_step + self._has_diverged - 1) // self._epoch

    def wrap_evaluation(self, evaluation: Callable[[Report], None]) -> Callable[[Report], None]:
        hook, frequency = super().wrap_evaluation(evaluation), self._frequency

        def if_asked(report: Report) -> None:
            epoch = self._epoch_of(report) + 1
            is_asked = epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency
            if is_asked or not (report.is_last or report.stage_step % self._epoch == 0):
                hook(report)

        return if_asked

    def _start(self) -> None:
        """What they print at the start, a resumed stage has printed before."""
        saved = self._saved
        self._patches.enter_context(announcing_writes())
        with redirect_stdout(io.StringIO()) if saved else nullcontext():
            super()._start()
            if self._trainer.step % self._epoch:  # No checkpoint holds the bar of the epoch.
                for callback in self._callbacks.values():
                    if type(callback) is stock.ProgbarLogger:
                        callback.on_epoch_begin(0)
        # `on_train_begin` may have started a file afresh.
        lost = [one for one in self._files.set(saved.get("files", [])) if one not in self._lost]
        if lost and self._copies.folder:
            warn(f"this resume will not match an unbroken run: {'; '.join(lost)}.")
            self._copies.folder.update(exact=False)

    def close(self) -> None:
        with self._patches:
            super().close()

    def _call(self, method: str, *arguments: Any, only: Sequence[str] | None = None) -> None:
        with noting_writes(self._files.note):
            super()._call(method, *arguments, only=only)

    def _keep_files(self) -> list[str]:
        return self._files.get()

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._lost += self._files.set(state.get("files", []))

    def _end_training(self) -> None:
        engine = self._trainer.engine
        if isinstance(optimizer := self._model.optimizer, keras.Optimizer) and optimizer.built:
            optimizer.finalize_variable_values(self._model.trainable_weights)
            engine.refresh_eval_weights()
        super()._end_training()
        self.ending = {"trainer": self._recompiler.get_state(), "callbacks": self._take_state()}

    def _keep_last(self, report: Report, keep: Keep) -> None:
        keep(report.step, is_scored=True)

    def restore_ending(self, ending: State) -> stock.History:
        """Leave the model, the optimizer and the callbacks as `fit` would, calling none of them."""
        self._attach()
        self._recompiler.set_state(ending["trainer"])
        if self.ending is None:  # Otherwise they have just ended, and have lost nothing.
            self.set_state(ending["callbacks"])
            self._set_values(ending["callbacks"])
        histories = [cb for cb in self._callbacks.values() if isinstance(cb, stock.History)]
        self._model.history = histories[-1]
        return histories[-1]
