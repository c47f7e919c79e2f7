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
from runner.store.checkpoints import Checkpoint
from runner.store.folder import Folder
from runner.store.journal import Journal
from runner.store.result import Result
from runner.store.stages import Stages

_BYPASSED = ("make_train_function", "make_test_function", "evaluate")
"""The methods of a model that Keras's `fit` calls, and our engine does not."""


@dataclass(frozen=True)
class Place:
    """Where a call of `fit` stands in its run, and what an earlier start left of it."""

    folder: Folder
    journal: Journal
    number: int
    first_step: int
    checkpoint: Checkpoint | None
    ending: State | None

    @property
    def record(self) -> State:
        """What is stored of the stage besides its state. It is empty for a new one."""
        state = self.checkpoint.state if self.checkpoint else self.ending or {}
        return dict(state.get("stage", {}))


@dataclass(frozen=True)
class Given(BuildCache):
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


def build_stage(config: Config, given: Given, first_step: int, *, is_new_model: bool) -> Build:
    """Raises if the engine cannot do just what Keras's `fit` would."""
    model, call = given.model, given.call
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
    built = build(config, is_at_start=is_new_model, cache=given)
    if built.trainer.engine.model is not model:
        raise ConfigError(
            "The learner makes a new model, and the script would go on with the untrained one. "
            "Use learner=prune, learner=cluster, or learner=quantize without activation_bits."
        )
    with translate_kernel_errors():
        built.trace()
    for metric in keras.tree.flatten(compile_arguments(model)):
        if isinstance(metric, keras.Metric) and metric.variables and np.size(metric.result()) > 1:
            raise ConfigError(f"The metric {metric.name} has several values.")
    return replace(built, call=call, first_step=first_step)


class Stage(Session):
    def __init__(self, place: Place, build: Build) -> None:
        self._place, self._stages = place, Stages(place.folder)
        self._printed = _Printed(self._stages.file(place.number, "txt"))
        self._record = _Record(place.number, build.config, self._printed)
        self._ending = place.ending
        super().__init__(place.folder, build)
        self._fit_callbacks = cast(FitCallbacks, self._callbacks)

    def _recover(self) -> Journal:
        place, length = self._place, self._build.first_step + self._build.length
        self._state = Parts({**self._default_hooks.parts, "stage": self._record})
        ending = self._ending
        if ending and ending["status"] == Status.FINISHED and ending["step"] != length:
            if not place.checkpoint:
                raise ConfigError(
                    f"The script has gone on from its call {place.number} of fit, which so cannot "
                    "get another length. Use rerun."
                )
            self._ending = None
        if place.checkpoint and not self._ending:
            self._restore(place.checkpoint)
        return place.journal

    @property
    def step(self) -> int:
        return self._build.step

    def progress(self) -> State:
        return {"step": self.step, "best": self._selection.get_state()}

    def train(self, pausing: Hook, watchers: Sequence[Hook]) -> Stop:
        """Go on to the end of the call, unless the run stops first."""
        if self._ending:
            self._record.set_state(self._ending["stage"])
            self._printed.repeat()
            return Stop(self._ending["reason"], Status(self._ending["status"]))
        self._stages.file(self._place.number).unlink(missing_ok=True)
        pinned = self._place.record.get("pinned", {})
        self._warn_if_inexact(self._build.config.with_values({"pinned": pinned}))
        self._begin()
        self._printed.repeat()
        with self._running(), self._printed.copying():
            stop = self._final_stop or self._train(pausing, *watchers)
        if stop.status.is_success:
            self._ending = self._make_ending(stop)
            self._stages.write_ending(self._place.number, self._ending)
        return stop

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

    def hand_back(self) -> keras.callbacks.History:
        """From the stored ending, also in an unbroken run, so that a resume cannot differ."""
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
        return history

    def finish(self, stop: Stop, best: State) -> Result:
        """End the run with this stage's model, and this score."""
        self._selection.set_state(best)
        if stop.status.is_success:  # The script may have changed it since.
            self._trainer.engine.set_eval_weights(self._selection.weights)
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
