"""Keras callbacks on our loop, called when and with what `fit` calls them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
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
from runner.keras_fit.recompiling import Recompiler
from runner.nn.keras_internals import last_profiled_step
from runner.nn.variables import values_of
from runner.training.trainer import Trainer
from runner.utils.global_draws import GlobalDraws
from runner.utils.terminal import warn

Logs = dict[str, Any]


class Keep(Protocol):
    def __call__(self, step: int, *, is_scored: bool = False) -> None:
        """Make the present weights the run's. `is_scored` if the report has their scores."""


_BATCH_METHODS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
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


class KerasCallbacks:
    """All of a run's callbacks. As in `fit`, they share one `logs`, in the order of the config."""

    _first_epoch = 0

    def __init__(
        self,
        trainer: Trainer,
        callbacks: Mapping[str, stock.Callback],
        steps_per_epoch: int,
        length: int,
        means: EpochMeans,
        recompiler: Recompiler,
        draws: GlobalDraws,
        *,
        may_write: bool,
    ) -> None:
        """A replay, and a worker other than the chief, may not write the run's files again."""
        self._trainer, self._model, self._epoch = trainer, trainer.engine.model, steps_per_epoch
        self._draws = draws
        self._callbacks = {
            key: callback
            for key, callback in self._choose(callbacks).items()
            if may_write or type(callback) not in _ONLY_WRITE
        }
        self._params: dict[str, Any] = {"verbose": 0, "epochs": math.ceil(length / steps_per_epoch)}
        self._states = {key: CallbackState(cb, self._model) for key, cb in self._callbacks.items()}
        self.by_batch = [key for key, cb in self._callbacks.items() if _needs_every_batch(cb)]
        self.profiled = {
            key: last_profiled_step(callback)
            for key, callback in self._callbacks.items()
            if isinstance(callback, stock.TensorBoard) and key not in self.by_batch
        }
        """Those that need every batch only up to a step."""
        self._means, self._recompiler, self._last_logs = means, recompiler, Logs()
        self._is_running = False
        self._saved_states: State | None = None
        """The callbacks' state, before they have been started and after they have been ended."""
        self._stopped_by: str | None = None
        self._reported: set[str] = set()

    def _choose(self, given: Mapping[str, stock.Callback]) -> dict[str, stock.Callback]:
        """The average is always swapped in, so no callback need do that."""
        kept = {key: cb for key, cb in given.items() if not isinstance(cb, stock.SwapEMAWeights)}
        return kept | {"history": stock.History()}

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
        """What the restored checkpoint could not hold."""
        states = (self._saved_states or {}).items()
        lost = [f"{key} has lost its {name}" for key, state in states for name in state["lost"]]
        return [*lost, *self._recompiler.inexact_because]

    def before(self, step: int) -> None:
        """Due before every execution."""
        if not self._is_running:
            self._start()
        epoch, batch = divmod(step, self._epoch)
        if batch == 0:
            self._call("on_epoch_begin", self._first_epoch + epoch, {})
        if watching := self._watching(step + 1):
            self._call("on_train_batch_begin", batch, {}, only=watching)

    def after(self, report: Report) -> Stop | None:
        """Due after every execution."""
        if (watching := self._watching(report.stage_step)) and self._trainer.latest.steps:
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
        engine, self._saved_states = self._trainer.engine, self._get_states()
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

    def _watching(self, step: int) -> list[str]:
        return [*self.by_batch, *(key for key, last in self.profiled.items() if step <= last)]

    def _log_names(self) -> list[str]:
        engine = self._trainer.engine
        terms = engine.terms if len(engine.terms) > 1 else []
        return ["loss", *terms, *engine.metrics] if engine.terms else engine.metrics

    def _logs(self) -> Logs:
        """The training half of Keras's `logs`."""
        means = self._means.result()
        return {name: means[name] for name in sorted(self._log_names()) if name in means}

    def _attach(self) -> None:
        with self._expose_optimizer():
            for callback in self._callbacks.values():
                _choose_mode(callback)
                callback.set_params(self._params | {"steps": self._epoch})
                callback.set_model(self._model)

    def _start(self) -> None:
        kept = {
            key: state for key, state in (self._saved_states or {}).items() if key in self._states
        }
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
        for key, state in self._states.items():
            state.set(kept.get(key, {}))
        self._is_running, self._saved_states = True, None

    def _end_epoch(self, report: Report) -> None:
        scores = {f"val_{name}": value for name, value in sorted(_scores(report).items())}
        self._last_logs = logs = self._logs() | scores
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

    def _get_states(self) -> State:
        states = {key: state.get() for key, state in self._states.items()}
        for key, state in states.items():
            if state["lost"] and key not in self._reported:
                self._reported.add(key)
                warn(
                    f"a checkpoint cannot hold the {', '.join(state['lost'])} of {key}, so no "
                    "resume can be exact. Give the callback get_state and set_state."
                )
        return states

    def get_state(self) -> State:
        states = self._get_states() if self._is_running else self._saved_states
        return {"callbacks": states}

    def set_state(self, state: State) -> None:
        self._saved_states = state["callbacks"]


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
        return _defines(callback, [name for name in _BATCH_METHODS if name != "on_batch_end"])
    return _defines(callback, _BATCH_METHODS)


def _defines(callback: stock.Callback, methods: Sequence[str]) -> bool:
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(stock.Callback, name)
        for name in methods
    )


def _is_stock(callback: keras.callbacks.Callback) -> bool:
    is_lambda = isinstance(callback, stock.LambdaCallback)
    return type(callback).__module__.startswith("keras.") and not is_lambda
