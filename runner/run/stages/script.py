"""Running a script from its top, and standing in for each of its calls of `fit`."""

import inspect
import math
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from runner.config.config import Config
from runner.config.objective import Objective
from runner.config.settings import ScriptSettings
from runner.core.hook import Hook, Report
from runner.core.signals import Signals, interruption, terminations
from runner.core.status import EXIT_FAILED, Status, Stop
from runner.errors import ConfigError, ReasonCode, TrialrunError
from runner.factory.optimizers import give_typed_optimizer
from runner.hooks.debugging import debugging
from runner.hooks.stopping import pause
from runner.keras_fit.fit_call import FitCall
from runner.run.cluster import is_multi_worker
from runner.run.comparability import describe_validation
from runner.run.hardware import Hardware, set_threads
from runner.run.header import say_header, say_title
from runner.run.stages.engine_stage import EngineStage, ScriptParts, build_stage
from runner.run.stages.followed import Followed
from runner.run.stages.keras_stage import KerasFit, KerasStage
from runner.run.stages.scoring import score_script
from runner.run.stages.seeding import Seeds
from runner.run.stages.stage import Stage, StageStart
from runner.run.stages.stage_config import (
    DEFAULT_OBJECTIVE,
    WITHOUT_VALIDATION,
    find_engine_settings,
    find_training_settings,
    make_stage_config,
    shared_pins,
    with_typed_lengths,
)
from runner.scripts.files import writing_into
from runner.scripts.path_internals import making_again
from runner.scripts.running import execute, format_traceback, open_stored
from runner.store.folder import OUTPUTS, Folder
from runner.store.journal import Journal
from runner.store.result import Result
from runner.store.stages import Stages
from runner.tracking.own_logging import OwnLogging
from runner.usercode.user_code import is_user_file
from runner.utils.terminal import log, say, say_rows

_OWN_LOSSES = (DEFAULT_OBJECTIVE, WITHOUT_VALIDATION, "train_loss", "loss")
"""The default objective of a script without `fit` is the first of these that it logs."""
# A loop may call `fit` thousands of times, and a stage is traced even if it is compiled already.
_MOST_BRIEF_CALLS, _MOST_BRIEF_STEPS = 3, 100


class _StopScript(BaseException):
    """Ends the script where it stands. Its own `except Exception` does not catch this."""


def run_script(
    folder: Folder, config: Config, *watchers: Hook, inexact_because: Sequence[str] = ()
) -> Result:
    """Run a held folder's script, from wherever the run stands. `watchers` are as for a session."""
    if is_multi_worker(config):
        raise ConfigError("A script runs in one process. For several GPUs, use backend=mirrored.")
    assert config.settings.script
    return _ScriptRun(folder, config, watchers, inexact_because).run(config.settings.script)


class _ScriptRun:
    def __init__(
        self, folder: Folder, config: Config, watchers: Sequence[Hook], inexact: Sequence[str]
    ) -> None:
        self._folder, self._config, self._settings = folder, config, config.settings
        self._watchers, self._inexact_because = watchers, inexact
        self._checkpoint, reached = Stages(folder).recover()
        self._journal, self._seeds = Journal(folder.journal, reached), Seeds(self._settings.seed)
        self._signals, train = Signals(), self._settings.train
        # What starts again from its first step would otherwise pause there each time.
        stop_at = train.stop_at if (train.stop_at or 0) > folder.result().step else None
        self._pause = pause(self._signals, stop_at, train.max_minutes)
        self._objective = self._settings.objective.first
        self._start = StageStart(folder, self._journal, number=0, first_step=0)
        self._own_loop = Followed(self._start, self._objective, self._obey)
        self._stage: Stage = self._own_loop
        self._logging = OwnLogging(folder, self._journal, self._trained_steps, self._follow_own)
        self._calls: WeakKeyDictionary[keras.Model, int] = WeakKeyDictionary()
        self._hardware: Hardware | None = None
        self._scope = ExitStack()
        self._outcome: Stop | BaseException | None = None
        """Why the script was left. It is kept, since a bare `except` swallows `_StopScript`."""

    def run(self, script: ScriptSettings) -> Result:
        folder, names = self._folder, dict[str, Any]()
        say_title(self._settings)
        say_rows(script=script.file)
        if note := open_stored(folder.code, script).backend_note:
            say_rows(keras=note)
        folder.begin(weights_sha256=None, baseline=None)
        folder.write_config(self._config)
        with ExitStack() as stack:
            stack.enter_context(debugging(self._settings))
            if folder.sweep or self._settings.debugs("quick"):
                stack.enter_context(writing_into(folder.path / OUTPUTS, Path(script.folder)))
            try:
                with (
                    making_again(folder.path),
                    self._on_hardware(),
                    self._seeds.entered(),
                    self._logging.entered(),
                    _replacing_fit(self._fit),
                    _handling_signals(self._interrupt),
                ):
                    names = execute(folder.code, script)
            except (_StopScript, KeyboardInterrupt):
                self._outcome = self._outcome or interruption(signal.SIGINT)
            except TrialrunError as error:
                self._outcome = self._outcome or error
            except Exception as error:
                if folder.sweep and "Permission denied" in str(error):  # Native code has no type.
                    error.add_note("A trial may not write among your files. Give it a new name.")
                self._outcome = self._outcome or _report_failure(error)
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            return self._end_early(self._outcome) if self._outcome else self._end(names)

    def _end_early(self, stop: Stop) -> Result:
        stage = self._stage
        if stop.status.is_final:
            return stage.finish(stop, stage.best)
        if not stage.has_checkpoints and stop.status is not Status.FAILED:
            say("No checkpoint holds this training, so it starts again on a resume.")
        return self._folder.end(
            stop, step=stage.step, best=stage.best, metrics=self._journal.latest
        )

    def _end(self, names: Mapping[str, Any]) -> Result:
        settings, stage, in_sweep = self._settings, self._stage, self._folder.sweep is not None
        if stage is self._own_loop:
            self._say_seeds()
            if not settings.debugs("quick") and (typed := list(find_training_settings(settings))):
                raise ConfigError(
                    f"{', '.join(typed)} had no effect, since the script never called Keras's fit. "
                    "Use its own settings, which --cfg job lists under script.",
                    reason_code=ReasonCode.NO_OBJECTIVE,
                )
        stage.adopt_weights()
        metric = self._objective.metric
        best = score_script(settings, metric, stage, self._journal, names, in_sweep=in_sweep)
        return stage.finish(Stop("the script ended", Status.FINISHED), best)

    @contextmanager
    def _on_hardware(self) -> Iterator[None]:
        """Unless a backend is typed, TensorFlow is left for the script to set up."""
        keras.config.set_dtype_policy(self._settings.backend.precision)
        if self._settings.choices["backend"] == "auto":
            set_threads(self._settings)
        else:
            self._hardware = Hardware.claim(self._config.settings)
        with self._scope:
            self._enter_scope()
            yield

    def _enter_scope(self) -> None:
        """The script makes its models in the backend's scope. The engine enters that by itself."""
        if self._hardware and self._hardware.backend.strategy is not tf.distribute.get_strategy():
            self._scope.enter_context(self._hardware.backend.strategy.scope())

    def _leave(self, outcome: Stop | BaseException) -> NoReturn:
        self._outcome = self._outcome or outcome
        raise _StopScript

    def _interrupt(self, number: int) -> NoReturn:
        """Outside of our engine there is nothing to save first, but the script may want to."""
        self._outcome = self._outcome or interruption(number)
        raise KeyboardInterrupt if number == signal.SIGINT else _StopScript

    def _obey(self, report: Report) -> None:
        for hook in (*self._watchers, self._pause):
            if stop := hook(report):
                self._leave(stop)

    def _trained_steps(self) -> int:
        return 0 if self._stage is self._own_loop else self._stage.step

    def _follow_own(self, step: int, metrics: dict[str, float]) -> None:
        """Until there is a `fit`, what the script logs is all that tells how it stands."""
        if self._stage is not self._own_loop:
            return
        loss = next((name for name in _OWN_LOSSES if name in self._journal.latest), None)
        if loss and self._take_default_objective(Objective(loss, "min")):
            self._stage = self._own_loop = Followed(self._start, self._objective, self._obey)
        self._own_loop.record(Report(step, None, dict(metrics)))

    def _take_default_objective(self, objective: Objective) -> bool:
        """Return whether that changes the run's, which it does not if one was typed."""
        is_default = self._settings.objective.first.metric == DEFAULT_OBJECTIVE
        if is_changed := is_default and objective != self._objective:
            self._objective = objective
            self._folder.update(objective=objective)
        return is_changed

    def _say_seeds(self) -> None:
        """Only once the script has had the chance to set its own."""
        if self._seeds.note:
            say_rows(seeds=self._seeds.note)

    def _fit(self, keras_fit: KerasFit, model: keras.Model, call: FitCall) -> Any:
        if self._outcome:
            self._leave(self._outcome)
        call = with_typed_lengths(call, self._settings)
        if not model.compiled or not call.epochs_to_train:
            return keras_fit(model, **vars(call))  # It raises, or trains nothing.
        self._scope.close()
        try:
            config = self._begin_stage(model, call)
            if stage := self._make_engine_stage(config, model, call):
                return self._train_on_engine(stage)
            self._stage = followed = KerasStage(self._start, self._objective, self._obey, model)
            with self._logging.in_stage([]):
                return followed.train(keras_fit, call)
        except TrialrunError as error:
            self._leave(error)
        finally:
            self._enter_scope()

    def _begin_stage(self, model: keras.Model, call: FitCall) -> Config:
        number, step, checkpoint = self._start.number + 1, self._trained_steps(), None
        if self._checkpoint and self._checkpoint.state["stage"]["number"] == number:
            checkpoint, self._checkpoint = self._checkpoint, None
        ending = Stages(self._folder).ending(number)
        self._start = StageStart(self._folder, self._journal, number, step, checkpoint, ending)
        if number == 1:
            self._say_seeds()
        elif not (ending or checkpoint):
            self._obey(Report(step, model))  # No request is heard at a stage's last step.
        config = make_stage_config(self._config, self._start, call, self._seeds.own or 0)
        self._take_default_objective(config.settings.objective.first)
        with model.distribute_strategy.scope():
            give_typed_optimizer(config.settings, model)
        return config

    def _make_engine_stage(
        self, config: Config, model: keras.Model, call: FitCall
    ) -> EngineStage | None:
        """None if the call is left to Keras."""
        start, needed_by = self._start, find_engine_settings(self._settings, model, call)
        earlier_calls = self._calls[model] = self._calls.get(model, -1) + 1
        if earlier_calls >= _MOST_BRIEF_CALLS and _is_brief(call) and not needed_by:
            if earlier_calls == _MOST_BRIEF_CALLS:
                say("Further brief calls of fit run under Keras's own, and restart on a resume.")
            return None
        say(f"Stage {start.number}", "bold")
        try:
            hardware = self._hardware or Hardware.claim(config.settings)
            parts = ScriptParts(model, call, self._seeds.op_seeds, hardware)
            built = build_stage(config, parts, start.first_step, is_new_model=not earlier_calls)
        except Exception as error:  # Keras raises its own, at the script's line, if that is wrong.
            _require_fallback(start, error, needed_by)
            say_rows(training=f"by Keras's own fit, so this stage restarts on a resume. {error}")
            log(traceback.format_exc())
            return None
        if start.number == 1:  # Its choice of hardware holds for a resume.
            self._folder.write_config(
                self._config.with_values({"pinned": shared_pins(built.config)})
            )
        if self._folder.sweep:
            Stages(self._folder).write_validation(start.number, describe_validation(built))
        stage = EngineStage(start, built)
        if start.ending and not built.trainer.step:
            say_rows(training="done before, and restored")
        else:
            say_header(built)
        return stage

    def _train_on_engine(self, stage: EngineStage) -> keras.callbacks.History:
        self._stage = stage
        stage.inexact_because += self._inexact_because
        with self._signals, self._seeds.in_stage(), self._logging.in_stage(stage.metric_names):
            stop = stage.train(self._pause, self._watchers)
        if not stop.status.is_success:
            self._leave(stop)
        if self._signals.stop:
            self._leave(self._signals.stop)
        return stage.restore_ending()


def _require_fallback(start: StageStart, error: Exception, needed_by: Sequence[str]) -> None:
    """Raise unless Keras's `fit` may take the call that the engine has refused with this error."""
    if getattr(error, "reason_code", None) is ReasonCode.DATA_CHANGED:
        raise ConfigError(
            f"The script's call {start.number} of fit is given other data than before. Restore "
            "the data, or start a new run.",
            reason_code=ReasonCode.DATA_CHANGED,
        ) from error
    if start.pinned:
        raise ConfigError(f"Stage {start.number} cannot go on as it began. {error}") from error
    if needed_by and isinstance(error, TrialrunError):
        raise ConfigError(
            f"{error} Keras's own fit cannot stand in, as it lacks {', '.join(needed_by)}."
        ) from error
    if needed_by:
        raise error


@contextmanager
def _replacing_fit(fit: Callable[[KerasFit, keras.Model, FitCall], Any]) -> Iterator[None]:
    """In Keras's trainer, so that a subclass's own `fit` still wraps it."""
    trainer = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))
    keras_fit, thread, in_fit = trainer.fit, threading.current_thread(), threading.Lock()

    @wraps(keras_fit)
    def replaced(*arguments: Any, **options: Any) -> Any:
        # Stages need one order, which a callback's own training or a thread's has no place in.
        if in_fit.locked() or threading.current_thread() is not thread:
            return keras_fit(*arguments, **options)
        given = inspect.signature(keras_fit).bind(*arguments, **options).arguments
        with in_fit:
            return fit(keras_fit, given.pop("self"), FitCall(**given))

    trainer.fit = replaced
    try:
        yield
    finally:
        trainer.fit = keras_fit


@contextmanager
def _handling_signals(handle: Callable[[int], None]) -> Iterator[None]:
    process = os.getpid()

    def receive(number: int, _: object) -> None:
        if os.getpid() == process:
            handle(number)
        signal.signal(number, signal.SIG_DFL)  # A child that the script has forked just dies.
        signal.raise_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *terminations()):
                stack.callback(signal.signal, number, signal.signal(number, receive))
        yield


def _is_brief(call: FitCall) -> bool:
    steps = call.steps_per_epoch
    if call.has_arrays and not steps:
        rows, *_ = np.shape(keras.tree.flatten(call.x)[0]) or [1]
        steps = math.ceil(rows / (call.batch_size or 32))
    return bool(steps and steps * call.epochs_to_train <= _MOST_BRIEF_STEPS)


def _report_failure(error: BaseException) -> Stop:
    say(format_traceback(error))
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if is_user_file(frame.filename)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:500]
    return Stop(summary + place, Status.FAILED, EXIT_FAILED)
