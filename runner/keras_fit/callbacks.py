"""Keras callbacks on our loop, called when and with what `fit` calls them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np
from keras import callbacks as stock

from runner.config.objective import Objective
from runner.core.hook import Report
from runner.core.state import State
from runner.core.status import Stop
from runner.errors import ConfigError, did_you_mean
from runner.hooks.summary import EpochMeans
from runner.keras_fit.callback_state import CallbackState
from runner.keras_fit.outer_state import OuterState
from runner.keras_fit.recompiling import Recompiler
from runner.nn.keras_internals import last_profiled_step
from runner.nn.variables import values_of
from runner.store.copies import Copies
from runner.training.trainer import Trainer
from runner.utils.global_draws import GlobalDraws
from runner.utils.terminal import warn

Logs = dict[str, Any]


class Keep(Protocol):
    def __call__(self, step: int, *, is_scored: bool = False) -> None:
        """Make the present weights the run's. `is_scored` if the report has their scores."""


_BEGIN_BATCH = ("on_batch_begin", "on_train_batch_begin")
_END_BATCH = ("on_batch_end", "on_train_batch_end")
_TEST_BATCH_METHODS = ("on_test_batch_begin", "on_test_batch_end")
_HOLD_FILES_OPEN = (stock.CSVLogger, stock.TensorBoard)
_ONLY_WRITE = (*_HOLD_FILES_OPEN, stock.ModelCheckpoint, stock.RemoteMonitor)
_AROUND_SCORING = ("on_test_begin", "on_test_end", "on_epoch_end", "on_train_end")


def check_callback(key: str, callback: stock.Callback, every: int | None) -> None:
    if every:
        raise ConfigError(f"{key}.every cannot apply: a Keras callback follows the epochs.")
    if isinstance(callback, stock.BackupAndRestore):
        raise ConfigError(
            f"{key} is a BackupAndRestore, which cannot work here. A run already keeps "
            "checkpoints, and `trialrun resume` continues it."
        )


def needs_test_batches(callback: stock.Callback) -> bool:
    return not _is_stock(callback) and _defines(callback, _TEST_BATCH_METHODS)


def choose_callbacks(
    given: Mapping[str, stock.Callback], *, may_write: bool
) -> dict[str, stock.Callback]:
    """Those that a run calls. The average is always swapped in, so no callback need do that.

    A replay, and a worker other than the chief, may not write the run's files again.
    """
    return {
        key: callback
        for key, callback in {**given, "history": stock.History()}.items()
        if not isinstance(callback, stock.SwapEMAWeights)
        and (may_write or type(callback) not in _ONLY_WRITE)
    }


@dataclass(frozen=True)
class Training:
    """The parts of a run that its callbacks work with."""

    trainer: Trainer
    recompiler: Recompiler
    means: EpochMeans
    draws: GlobalDraws
    copies: Copies
    steps_per_epoch: int
    length: int


class KerasCallbacks:
    """All of a run's callbacks. As in `fit`, they share one `logs`, in the order of the config."""

    def __init__(
        self,
        training: Training,
        callbacks: Mapping[str, stock.Callback],
        *,
        first_epoch: int = 0,
        verbose: int | str = 0,
    ) -> None:
        self._trainer, self._model = training.trainer, training.trainer.engine.model
        self._means, self._recompiler = training.means, training.recompiler
        self._draws, self._copies = training.draws, training.copies
        self._callbacks, self._epoch = callbacks, training.steps_per_epoch
        self._first_epoch = first_epoch
        epochs = first_epoch + math.ceil(training.length / self._epoch)
        self._params = {"verbose": verbose, "epochs": epochs, "steps": self._epoch}
        self._states = {key: CallbackState(cb, self._model) for key, cb in callbacks.items()}
        self._outer = OuterState(callbacks, self._model, self._copies)
        self.by_batch = [key for key, cb in self._callbacks.items() if _needs_every_batch(cb)]
        self.profiled = {
            key: last_profiled_step(callback)
            for key, callback in self._callbacks.items()
            if isinstance(callback, stock.TensorBoard) and key not in self.by_batch
        }
        """Those that need every batch only up to a step."""
        self._last_logs = Logs()
        self._is_running = False
        self._saved: State = {}
        """The callbacks' state, before they have been started and after they have been ended."""
        self._copies_in_use: list[str] = []
        self._lost: list[str] = []
        self._stopped_by: str | None = None
        self._reported: set[str] = set()

    def check(self, scores: Sequence[str]) -> None:
        """`scores` are the names of the validation metrics."""
        names = [*self._log_names(), *(f"val_{name}" for name in scores), "learning_rate"]
        is_closed = all(map(_is_stock, self._callbacks.values()))  # Another could add to the logs.
        for key, callback in self._callbacks.items():
            monitor = getattr(callback, "monitor", None)
            is_read = getattr(callback, "save_best_only", True) and isinstance(monitor, str)
            if is_read and is_closed and monitor not in names:
                raise ConfigError(
                    f"{key}.monitor={monitor} is not among this run's logs. "
                    f"{did_you_mean(str(monitor), names)}"
                )
            if key in self.by_batch:
                warn(f"{key} needs every batch, so steps run singly, which can be far slower.")
            if needs_test_batches(callback):
                warn(f"{key} is not told of single validation batches, only of on_test_end.")

    @property
    def inexact_because(self) -> list[str]:
        """What could not be restored from a checkpoint, or from a stage's ending."""
        return [*self._lost, *self._recompiler.inexact_because]

    def before(self, step: int) -> None:
        """Due before every execution."""
        if not self._is_running:
            self._start()
        epoch, batch = divmod(step, self._epoch)
        if batch == 0:
            self._call("on_epoch_begin", self._first_epoch + epoch, {})
        if watching := self._watching(step + 1, _BEGIN_BATCH):
            self._call("on_train_batch_begin", batch, {}, only=watching)

    def after(self, report: Report) -> Stop | None:
        """Due after every execution."""
        watching = self._watching(report.stage_step, _END_BATCH)
        if watching and self._trainer.latest.steps:
            batch = (report.stage_step - 1) % self._epoch
            self._call("on_train_batch_end", batch, self._logs(), only=watching)
        # Unless it is watching the batches, a callback is heard at the end of the epoch.
        return self._stop() if self.by_batch else None

    def wrap_evaluation(self, evaluation: Callable[[Report], None]) -> Callable[[Report], None]:
        def hook(report: Report) -> None:
            self._call("on_test_begin", {})
            evaluation(report)
            self._call("on_test_end", _scores(report))

        return hook if self._trainer.source.size("val") else evaluation

    def end_epoch(self, report: Report) -> Stop | None:
        """Due after each epoch's evaluation. An epoch that is cut short is left to `end`."""
        if report.stage_step % self._epoch == 0:
            self._end_epoch(report)
        return self._stop()

    def end(self, report: Report, keep: Keep) -> None:
        """End training. If a callback chooses the final weights, `keep` is given their step.

        All that it changes is undone, so that a run that is made longer goes on as an unbroken one.
        """
        engine, self._saved = self._trainer.engine, self._take_state()
        self._is_running = False
        with self._restoring_state():
            weights = values_of(engine.eval_weights)
            if report.stage_step % self._epoch:
                self._end_epoch(report)
            self._end_training()
            chosen = values_of(engine.eval_weights)
            epochs = [
                getattr(callback, "best_epoch", 0) + 1 - self._first_epoch
                for callback in self._callbacks.values()
                if getattr(callback, "restore_best_weights", False)
                and getattr(callback, "best_weights", None) is not None
            ]
            if epochs or not all(map(np.array_equal, weights, chosen)):
                engine.set_eval_weights(chosen)
                restored = report.first_step + epochs[-1] * self._epoch if epochs else report.step
                keep(min(report.step, restored))
            else:
                self._keep_last(report, keep)

    def _end_training(self) -> None:
        self._call("on_train_end", self._last_logs)

    def _keep_last(self, report: Report, keep: Keep) -> None:
        """The callbacks have left the weights alone, so the objective's choice stands."""

    def close(self) -> None:
        """Training stops without having ended, as at a pause."""
        if self._is_running:
            keys = [key for key, cb in self._callbacks.items() if type(cb) in _HOLD_FILES_OPEN]
            self._call("on_train_end", self._last_logs, only=keys)
        self._copies.remove_unused(self._copies_in_use)

    def _watching(self, step: int, methods: Sequence[str]) -> list[str]:
        keys = [*self.by_batch, *(key for key, last in self.profiled.items() if step <= last)]
        return [key for key in keys if _defines(self._callbacks[key], methods)]

    def _log_names(self) -> list[str]:
        engine = self._trainer.engine
        terms = engine.terms if len(engine.terms) > 1 else []
        return ["loss", *terms, *engine.metrics] if engine.terms else engine.metrics

    def _logs(self) -> Logs:
        """The training half of Keras's `logs`."""
        means = self._means.result()
        return {name: means[name] for name in sorted(self._log_names()) if name in means}

    def _epoch_logs(self, scores: Logs) -> Logs:
        return self._logs() | scores

    def _attach(self) -> None:
        with self._expose_optimizer():
            for callback in self._callbacks.values():
                _choose_mode(callback)
                callback.set_params(dict(self._params))
                callback.set_model(self._model)

    def _start(self) -> None:
        kept = self._saved.get("callbacks") or {}
        self._model.stop_training = False
        self._attach()
        for key, state in self._states.items():
            state.prepare(kept.get(key, {}))
        if kept:
            # What they do to the model at the start, they have done before.
            with self._restoring_state():
                self._call("on_train_begin", {})
        else:
            self._call("on_train_begin", {})
        self._set_values(self._saved)
        self._is_running, self._saved = True, {}

    def _end_epoch(self, report: Report) -> None:
        scores = {f"val_{name}": value for name, value in sorted(_scores(report).items())}
        self._last_logs = logs = self._epoch_logs(scores)
        known = {*logs, "learning_rate"}
        self._call("on_epoch_end", self._epoch_of(report), logs)
        for name, value in logs.items():
            if name not in known and np.ndim(value) == 0:
                with suppress(TypeError, ValueError):  # Text is for other callbacks.
                    report.metrics[metric_name(name)] = float(value)

    def _epoch_of(self, report: Report) -> int:
        return self._first_epoch + (report.stage_step - 1) // self._epoch

    def _call(self, method: str, *arguments: Any, only: Sequence[str] | None = None) -> None:
        engine = self._trainer.engine
        may_train_on = self._is_running or method == "on_train_begin"
        with (
            self._recompiler.following() if may_train_on else nullcontext(),
            engine.expose_eval_weights() if method in _AROUND_SCORING else nullcontext(),
            self._expose_optimizer(),
            self._draws.entered(),
        ):
            for key in self._callbacks if only is None else only:
                getattr(self._callbacks[key], method)(*arguments)
                if self._model.stop_training and not self._stopped_by:
                    self._stopped_by = f"{key} ({type(self._callbacks[key]).__name__})"
        self._outer.note_call()
        engine.refresh_eval_weights()

    def _stop(self) -> Stop | None:
        return Stop(f"{self._stopped_by} stopped training") if self._model.stop_training else None

    def _expose_optimizer(self) -> AbstractContextManager[None]:
        trainer = self._trainer
        rate = trainer.hyperparams.lr_at(trainer.step)
        return trainer.engine.expose_optimizer(rate, trainer.set_rate)

    @contextmanager
    def _restoring_state(self) -> Iterator[None]:
        trainer = self._trainer
        state, hyperparams = self._recompiler.get_state(), trainer.hyperparams
        draws = self._draws.get_state()
        yield
        self._draws.set_state(draws)
        self._recompiler.restore(state)
        trainer.engine.refresh_eval_weights()
        trainer.hyperparams = hyperparams

    def _take_state(self) -> State:
        states = {key: state.get() for key, state in self._states.items()}
        outer, files = self._outer.get(), self._keep_files()
        for key, state in states.items():
            if state["lost"]:
                self._warn_once(
                    f"a checkpoint cannot hold the {', '.join(state['lost'])} of {key}, so no "
                    "resume can be exact. Give the callback get_state and set_state."
                )
        for name in outer["lost"]:
            self._warn_once(
                f"a checkpoint cannot hold {name}, which a callback may change, so no resume can "
                "be exact. Use numbers, text, arrays, lists and dictionaries for it."
            )
        copies = [*files, *filter(None, [outer["copy"]])]
        self._copies_in_use = [*copies, *self._saved.get("copies", [])]
        self._copies.remove_unused(self._copies_in_use)
        return {"callbacks": states, "outer": outer, "files": files, "copies": copies}

    def _keep_files(self) -> list[str]:
        """The names of the copies. Only a script's files are kept."""
        return []

    def _warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            warn(message)

    def _set_values(self, saved: State) -> None:
        for key, state in self._states.items():
            state.set((saved.get("callbacks") or {}).get(key, {}))
        if "outer" in saved:
            self._outer.set(saved["outer"])

    def get_state(self) -> State:
        return self._take_state() if self._is_running else {"callbacks": None} | self._saved

    def set_state(self, state: State) -> None:
        """The values come back after `on_train_begin`, which resets many."""
        self._saved, states = state, (state["callbacks"] or {}).items()
        self._lost = [f"{key} has lost its {name}" for key, one in states for name in one["lost"]]
        lost_names = self._outer.find_lost(state["outer"]) if "outer" in state else []
        self._lost += [f"what a callback did to {name} is lost" for name in lost_names]


def _scores(report: Report) -> Logs:
    metrics = report.metrics.items()
    return {name.removeprefix("val/"): value for name, value in metrics if name.startswith("val/")}


def metric_name(name: str) -> str:
    if "/" in name:
        return name
    return f"val/{name.removeprefix('val_')}" if name.startswith("val_") else f"train/{name}"


def _choose_mode(callback: stock.Callback) -> None:
    """Keras looks for a metric's direction among the compiled ones, which may not include it."""
    if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor_op"):
        with suppress(ConfigError):
            callback.mode = Objective.of(callback.monitor, "auto").mode


def _needs_every_batch(callback: stock.Callback) -> bool:
    match type(callback):
        case stock.ModelCheckpoint:
            return bool(callback.save_freq != "epoch")
        case stock.TensorBoard:
            return bool(callback.update_freq != "epoch")
        case stock.ProgbarLogger:
            return False
        case stock.TerminateOnNaN:  # The engine already stops at the step that is not finite.
            return False
    if getattr(callback.on_batch_end, "__module__", "").startswith("mlflow."):  # It repeats ours.
        return _defines(callback, (*_BEGIN_BATCH, "on_train_batch_end"))
    return _defines(callback, _BEGIN_BATCH + _END_BATCH)


def _defines(callback: stock.Callback, methods: Sequence[str]) -> bool:
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(stock.Callback, name)
        for name in methods
    )


def _is_stock(callback: keras.callbacks.Callback) -> bool:
    is_lambda = isinstance(callback, stock.LambdaCallback)
    return type(callback).__module__.startswith("keras.") and not is_lambda
