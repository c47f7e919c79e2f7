"""A script's call of `fit` on our engine: a session that leaves the model as Keras would."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

import keras
import numpy as np

from runner.backends.backend import Backend
from runner.config.config import Config
from runner.config.settings import Settings
from runner.core.hook import Hook
from runner.core.source import Array, Source, source_extras
from runner.core.state import Parts, State
from runner.core.status import Status, Stop
from runner.datasets.reseeding import OpSeeds
from runner.errors import ConfigError
from runner.factory.network import fit_together, preserving_rng_state
from runner.factory.parts import context_of
from runner.factory.preprocessed import note_raw_data
from runner.keras_fit.callbacks import check_callback, needs_test_batches
from runner.keras_fit.fit_call import FitCall
from runner.keras_fit.fit_callbacks import FitCallbacks
from runner.nn.keras_internals import compile_arguments, overrides, seed_states
from runner.nn.variables import values_of
from runner.run.build import Build, build
from runner.run.cache import BuildCache
from runner.run.finishing import keep_adapted
from runner.run.hardware import Hardware, translate_kernel_errors
from runner.run.session import Session
from runner.run.stages.stage import StageStart
from runner.store.archive import write_state
from runner.store.folder import SIGNATURE
from runner.store.journal import Journal
from runner.store.result import Best, Result
from runner.store.stages import Stages
from runner.utils.terminal import say

_BYPASSED = ("make_train_function", "make_test_function", "evaluate")
"""The methods of a model that Keras's `fit` calls, and our engine does not."""


@dataclass(frozen=True)
class ScriptParts(BuildCache):
    """Hands a build the model and the data that the script has made."""

    model: keras.Model
    call: FitCall
    op_seeds: OpSeeds
    hardware: Hardware

    def claim_hardware(self, settings: Settings) -> Hardware:
        return self.hardware

    def open_data(
        self, settings: Settings, pins: dict[str, Any] | None, split_codes: Array | None
    ) -> Source:
        return self.call.open_source(context_of(settings, pins), self.op_seeds)

    def make_model(
        self, settings: Settings, backend: Backend, source: Source
    ) -> tuple[keras.Model, Source]:
        for_model = source_extras(source).for_model
        source = fit_together(settings, backend, self.model, source, for_model)
        return self.model, note_raw_data(source, self.model, self.call.x, settings.train.batch_size)


def build_stage(
    config: Config, parts: ScriptParts, first_step: int, *, is_new_model: bool
) -> Build:
    """Raises if the engine cannot do just what Keras's `fit` would."""
    model, call = parts.model, parts.call
    if model.distribute_strategy is not parts.hardware.backend.strategy:
        raise ConfigError("The script has made its model under a strategy of its own.")
    if isinstance(call.callbacks, keras.callbacks.CallbackList):
        raise ConfigError("Its callbacks are a CallbackList.")
    is_validated = call.validation_data is not None or call.validation_split
    for callback in keras.tree.flatten(call.callbacks or []):
        check_callback("A callback", callback, None)
        if is_validated and needs_test_batches(callback):
            raise ConfigError(f"{type(callback).__name__} follows single validation batches.")
    # KerasHub's `evaluate` only preprocesses, and leaves alone the data that `fit` passes it.
    harmless = {"evaluate"} if hasattr(model, "preprocess_samples") else set()
    if own := [name for name in _BYPASSED if overrides(model, name) and name not in harmless]:
        raise ConfigError(f"The model has its own {own[0]}.")
    if model.run_eagerly and not overrides(model, "train_step"):
        raise ConfigError("The model is compiled with run_eagerly.")
    with preserving_rng_state():  # Making Keras's shared generator would shift the next model's.
        seed_states(model)
    built = build(config, is_at_start=is_new_model, cache=parts)
    if built.trainer.engine.model is not model:
        raise ConfigError(
            "The learner makes a new model, and the script would go on with the untrained one. "
            "Use learner=prune, learner=cluster, or learner=quantize without activation_bits."
        )
    with translate_kernel_errors():
        built = built.trace()
    for metric in keras.tree.flatten(compile_arguments(model)):
        if isinstance(metric, keras.Metric) and metric.variables and np.size(metric.result()) > 1:
            raise ConfigError(f"The metric {metric.name} has several values.")
    return replace(built, call=call, first_step=first_step)


class EngineStage(Session):
    has_checkpoints = True

    def __init__(self, start: StageStart, build: Build) -> None:
        self._start, self._stages = start, Stages(start.folder)
        self._printed = _Printed(self._stages.file(start.number, "txt"))
        self._record = _Record(start.number, build.config, self._printed)
        self._ending, self._has_model = start.ending, True
        super().__init__(start.folder, build)
        self._fit_callbacks = cast(FitCallbacks, self._callbacks)

    def _recover(self) -> Journal:
        start, length = self._start, self._build.first_step + self._build.length
        self._state = Parts({**self._default_hooks.parts, "stage": self._record})
        ending = self._ending
        if ending and ending["status"] == Status.FINISHED and ending["step"] != length:
            if not start.checkpoint:
                raise ConfigError(
                    f"The script has gone on from its call {start.number} of fit, which so cannot "
                    "get another length. Use rerun."
                )
            self._ending = None
        if start.checkpoint and not self._ending:
            self._restore(start.checkpoint)
        return start.journal

    @property
    def step(self) -> int:
        return self._build.step

    @property
    def best(self) -> Best:
        return Best(step=self._selection.step, value=self._selection.value)

    def train(self, pausing: Hook, watchers: Sequence[Hook]) -> Stop:
        """Go on to the end of the call, unless the run stops first."""
        if self._ending:
            self._record.set_state(self._ending["stage"])
            self._printed.repeat()
            return Stop(self._ending["reason"], Status(self._ending["status"]))
        self._stages.file(self._start.number).unlink(missing_ok=True)
        self._judge_exactness()
        self._begin()
        self._printed.repeat()
        with self._running(), self._printed.copying():
            stop = self._final_stop or self._train(pausing, *watchers)
        if stop.status.is_success:
            self._ending = self._make_ending(stop)
            self._stages.write_ending(self._start.number, self._ending)
        return stop

    def _judge_exactness(self) -> None:
        self._warn_if_inexact(self._build.config.with_values({"pinned": self._start.pinned}))

    def _make_ending(self, stop: Stop) -> State:
        assert self._fit_callbacks.ending
        return self._fit_callbacks.ending | {
            "stage": self._record.get_state(),
            "seeds": values_of(seed_states(self._trainer.engine.model)),
            "best": self._selection.get_state(),
            "step": self.step,
            "status": stop.status,
            "reason": stop.reason,
        }

    def restore_ending(self) -> keras.callbacks.History:
        """Leave all as `fit` would. An unbroken run does it too, so that a resume cannot differ."""
        assert self._ending
        trainer, engine = self._trainer, self._trainer.engine
        history = self._fit_callbacks.restore_ending(self._ending)
        engine.refresh_eval_weights()
        engine.set_eval_weights(values_of(engine.eval_weights))
        for variable, value in zip(seed_states(engine.model), self._ending["seeds"], strict=True):
            variable.assign(value)
        with engine.expose_optimizer(trainer.hyperparams.lr, trainer.set_rate):
            pass  # The next call starts from the rate before any `decay`.
        self._selection.keep(**self._ending["best"])
        assert self._build.call
        epoch = self._build.steps_per_epoch
        self._build.call.leave_data(self._settings.seed, -(-trainer.step // epoch), epoch)
        if self._ending is self._start.ending and self._folder.result().exact:
            self.inexact_because += self._fit_callbacks.inexact_because
            self._judge_exactness()
        return history

    def adopt_weights(self) -> None:
        """The script may have loaded others, such as those of its best epoch."""
        engine, selection = self._trainer.engine, self._selection
        weights = values_of(engine.model.weights)
        if [one.shape for one in weights] != [one.shape for one in selection.weights]:
            say("No model is stored, since the script has added or removed layers after its fit.")
            self._has_model = False
            return
        if all(map(np.array_equal, weights, selection.weights)):
            return
        engine.set_eval_weights(weights)
        metric = self._settings.objective.first.metric
        value = self._build.evaluation.metrics("val").get(metric, selection.value)
        selection.keep(selection.step or 0, value)
        write_state(
            self._folder.checkpoints.file("best", self.best.step or 0), {"weights": weights}
        )
        if selection.value is not None:  # A step later, since each step has one value.
            self._journal.append(self.step + 1, {f"best/{metric}": selection.value})

    def finish(self, stop: Stop, best: Best) -> Result:
        self._selection.set_state(dict(best))
        if not self._has_model:
            (self._folder.path / SIGNATURE).unlink(missing_ok=True)
            return self._folder.end(stop, **self._recorder.progress(self.step))
        self._begin()
        keep_adapted(self._folder, self._build)
        with self._running():
            return self._finish(stop)


class _Printed:
    """What a stage has printed, which a resume prints again. It stays on the machine."""

    def __init__(self, file: Path) -> None:
        self._file, self.size = file, 0

    def repeat(self) -> None:
        if self._file.exists():
            with self._file.open("r+b") as stream:
                sys.stdout.write(stream.read(self.size).decode(errors="replace"))
                self.size = stream.truncate()

    @contextmanager
    def copying(self) -> Iterator[None]:
        self._file.parent.mkdir(exist_ok=True)
        self._file.touch(0o600)
        self._screen: IO[str] = sys.stdout
        with self._file.open("ab", buffering=0) as self._copy, redirect_stdout(cast(Any, self)):
            yield

    def write(self, text: str) -> int:
        if not self._copy.closed:  # A logging handler may have kept this object.
            self.size += self._copy.write(text.encode(errors="replace"))
        return self._screen.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._screen, name)


@dataclass(frozen=True)
class _Record:
    number: int
    config: Config
    printed: _Printed

    def get_state(self) -> State:
        pinned = self.config.tree["pinned"]
        return {"number": self.number, "pinned": pinned, "printed": self.printed.size}

    def set_state(self, state: State) -> None:
        self.printed.size = state["printed"]
