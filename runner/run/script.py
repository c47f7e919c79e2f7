"""A script as a run: it runs from its top, and each call of `fit` is a stage."""

import inspect
import math
import numbers
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from runner.config.config import Config
from runner.config.objective import MODEL_SIZES, Objective
from runner.core.hook import Hook, Report
from runner.core.signals import Signals, interruption, terminations
from runner.core.status import EXIT_FAILED, Status, Stop
from runner.errors import ConfigError, ReasonCode, TrialrunError
from runner.factory.optimizers import give_typed_optimizer
from runner.hooks.debugging import debugging
from runner.hooks.stopping import pause
from runner.keras_fit.fit_call import FitCall
from runner.run.cluster import is_multi_worker
from runner.run.hardware import Hardware, set_threads
from runner.run.header import say_header, say_title
from runner.run.keras_stage import KerasStage, find_inapplicable
from runner.run.seeding import Seeds
from runner.run.stage import Given, Place, Stage, build_stage
from runner.scripts.files import writing_into
from runner.scripts.running import execute, format_traceback, open_stored
from runner.store import journal
from runner.store.folder import OUTPUTS, Folder
from runner.store.result import Result
from runner.store.stages import Stages
from runner.tracking.own_logging import OwnLogging
from runner.usercode.user_code import is_user_file
from runner.utils.randomness import generator
from runner.utils.terminal import log, say, say_rows, warn

KerasFit = Callable[..., Any]

_DEFAULT_OBJECTIVE, _WITHOUT_VALIDATION = "val/loss", "train/loss"
_OWN_LOSSES = (_DEFAULT_OBJECTIVE, _WITHOUT_VALIDATION, "train_loss", "loss")
"""The default objective of a script without `fit` is the first of these that it logs."""
_OF_A_STAGE = ("data", "data_digest", "plan", "schedule_steps", "xla")
"""The pins that each stage has for itself."""
_SECONDS_BETWEEN_RESULTS = 5
# A loop may call `fit` thousands of times, and each stage on our engine is traced anew.
_MOST_BRIEF_CALLS, _MOST_BRIEF_STEPS = 3, 100


class _Leaving(BaseException):
    """Ends the script where it stands. Its own `except Exception` does not catch this."""


def run_script(
    folder: Folder, config: Config, *watchers: Hook, inexact_because: Sequence[str] = ()
) -> Result:
    """Run a held folder's script, from wherever the run stands. `watchers` are as for a session."""
    if is_multi_worker(config):
        raise ConfigError("A script runs in one process. For several GPUs, use backend=mirrored.")
    return _ScriptRun(folder, config, watchers, inexact_because).run()


class _ScriptRun:
    def __init__(
        self, folder: Folder, config: Config, watchers: Sequence[Hook], inexact: Sequence[str]
    ) -> None:
        self._folder, self._config, self._settings = folder, config, config.settings
        self._watchers, self._inexact_because, self._stages = watchers, inexact, Stages(folder)
        self._checkpoint, reached = self._stages.recover()
        self._journal = journal.Journal(folder.journal, reached)
        self._seeds, self._signals = Seeds(self._settings.seed), Signals()
        self._logging = OwnLogging(folder, self._journal, lambda: self._step, self._follow_own)
        train, self._earlier_step = self._settings.train, folder.result().step
        # What starts again from its first step would otherwise pause there each time.
        stop_at = train.stop_at if (train.stop_at or 0) > self._earlier_step else None
        self._pause = pause(self._signals, stop_at, train.max_minutes)
        self._objective = self._settings.objective.first
        self._hardware: Hardware | None = None
        self._scope = ExitStack()
        self._stage: Stage | KerasStage | None = None
        self._count, self._is_in_fit = 0, False
        self._calls: WeakKeyDictionary[keras.Model, int] = WeakKeyDictionary()
        self._own_best: dict[str, Any] = {}
        self._own_step, self._updated = 0, 0.0
        self._outcome: Stop | BaseException | None = None
        """Why the script was left. It is kept, since a bare `except` would swallow `_Leaving`."""

    @property
    def _step(self) -> int:
        return self._stage.step if self._stage else 0

    def run(self) -> Result:
        script = self._settings.script
        assert script
        say_title(self._settings)
        say_rows(script=script.file)
        if note := open_stored(self._folder.code, script).backend_note:
            say_rows(keras=note)
        self._folder.begin(weights_sha256=None, baseline=None)
        self._folder.write_config(self._config)
        with ExitStack() as stack:
            self._choose_hardware(stack)
            names: Mapping[str, Any] = {}
            is_apart = self._folder.sweep or self._settings.debugs("quick")
            outputs = self._folder.path / OUTPUTS
            try:
                with (
                    writing_into(outputs, Path(script.folder)) if is_apart else nullcontext(),
                    self._scope,
                    self._seeds.entered(),
                    self._logging.entered(),
                    _replacing_fit(self._fit),
                    self._leaving_on_signals(),
                ):
                    names = execute(self._folder.code, script)
            except _Leaving:
                pass
            except TrialrunError as error:
                self._outcome = self._outcome or error
            except Exception as error:
                self._outcome = self._outcome or _report_failure(error)
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            if not self._count:
                self._say_seeds()
            return self._finish(self._outcome, names)

    def _say_seeds(self) -> None:
        """Only once the script has had the chance to set its own."""
        if self._seeds.note:
            say_rows(seeds=self._seeds.note)

    def _choose_hardware(self, stack: ExitStack) -> None:
        """Unless a backend is typed, TensorFlow is left for the script to set up."""
        settings = self._settings
        stack.enter_context(debugging(settings))
        keras.config.set_dtype_policy(settings.backend.precision)
        if settings.choices["backend"] == "auto":
            set_threads(settings)
            return
        self._hardware = Hardware.claim(self._config.without_batch_shards().settings)
        self._enter_scope()

    def _enter_scope(self) -> None:
        """The script makes its models in the backend's scope. The engine enters that by itself."""
        if self._hardware and self._hardware.backend.strategy is not tf.distribute.get_strategy():
            self._scope.enter_context(self._hardware.backend.strategy.scope())

    @contextmanager
    def _leaving_on_signals(self) -> Iterator[None]:
        """Outside of `fit` there is nothing to save first."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, *terminations()):
                    earlier = signal.signal(number, lambda n, _: self._leave(interruption(n)))
                    stack.callback(signal.signal, number, earlier)
            yield

    def _leave(self, outcome: Stop | BaseException) -> NoReturn:
        self._outcome = self._outcome or outcome
        raise _Leaving

    def _fit(self, keras_fit: KerasFit, model: keras.Model, call: FitCall) -> Any:
        if self._is_in_fit:  # A callback trains a model of its own.
            return keras_fit(model, **vars(call.for_keras()))
        if self._outcome:
            self._leave(self._outcome)
        self._is_in_fit = True
        self._scope.close()
        try:
            return self._train_stage(keras_fit, model, call)
        except TrialrunError as error:
            self._leave(error)
        finally:
            self._is_in_fit = False
            self._enter_scope()

    def _train_stage(self, keras_fit: KerasFit, model: keras.Model, call: FitCall) -> Any:
        call = self._with_typed_lengths(call)
        if not model.compiled or not call.epochs_to_train:
            return keras_fit(model, **vars(call.for_keras()))  # It raises, or trains nothing.
        place = self._next_place()
        if self._stage and not (place.ending or place.checkpoint):
            self._leave_if_asked(Report(self._step, model))  # Not heard at a stage's last step.
        config = self._config_for(place, call)
        self._use_objective(config.settings.objective.first)
        with model.distribute_strategy.scope():
            give_typed_optimizer(config.settings, model)
        if place.number == 1:
            self._say_seeds()
        earlier_calls = self._calls[model] = self._calls.get(model, -1) + 1
        may_hand_over = not any(find_inapplicable(self._settings))
        if may_hand_over and earlier_calls >= _MOST_BRIEF_CALLS and _is_brief(call):
            if earlier_calls == _MOST_BRIEF_CALLS:
                say("Further brief calls of fit run under Keras's own, and restart on a resume.")
            return self._train_under_keras(place, keras_fit, model, call)
        say(f"Stage {place.number}", "bold")
        try:
            given = Given(model, call, self._seeds.op_seeds, self._hardware_for(config, model))
            built = build_stage(config, given, self._step, is_new_model=not earlier_calls)
        except Exception as error:  # Keras raises its own, at the script's line, if that is wrong.
            self._require_keras_will_do(place, error)
            say_rows(training=f"by Keras's own fit, so this stage restarts on a resume. {error}")
            log(traceback.format_exc())
        else:
            say_header(built)
            if place.number == 1:
                self._store_pins(built.config)
            return self._train_on_engine(Stage(place, built))
        return self._train_under_keras(place, keras_fit, model, call)

    def _next_place(self) -> Place:
        self._count = number = self._count + 1
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint and checkpoint.state["stage"]["number"] != number:
            checkpoint, self._checkpoint = None, checkpoint
        ending = self._stages.ending(number)
        return Place(self._folder, self._journal, number, self._step, checkpoint, ending)

    def _with_typed_lengths(self, call: FitCall) -> FitCall:
        settings, train = self._settings, self._settings.train
        if "train.batch_size" in settings.pinned.given and call.has_arrays:
            call = replace(call, batch_size=train.batch_size)
        if isinstance(train.epochs, int | float):
            call = replace(call, epochs=call.initial_epoch + math.ceil(train.epochs))
        return call

    def _config_for(self, place: Place, call: FitCall) -> Config:
        """The run's config, with the call's arguments in place of the settings not typed."""
        settings, train = self._settings, self._settings.train
        seed = generator(settings.seed, "stage", place.number, self._seeds.own or 0).integers(2**31)
        common = self._config.tree.get("pinned", {})
        pinned = {name: pin for name, pin in common.items() if name not in _OF_A_STAGE}
        pinned |= {k: v for k, v in place.record.get("pinned", {}).items() if k in _OF_A_STAGE}
        values: dict[str, Any] = {"seed": int(seed), "pinned": pinned}
        if not (train.steps or train.epochs):
            values["train.epochs"] = call.epochs_to_train
        if "train.batch_size" not in settings.pinned.given:
            values["train.batch_size"] = int(call.batch_size or 32)
        if (policy := keras.config.dtype_policy().name).startswith("mixed"):
            values["backend.precision"] = policy
        metric = settings.objective.first.metric
        if metric == _DEFAULT_OBJECTIVE or metric.startswith("script/"):
            is_validated = call.validation_data is not None or call.validation_split
            metric = _DEFAULT_OBJECTIVE if is_validated else _WITHOUT_VALIDATION
            values["objective"] = {"metric": metric, "mode": "min"}
        return self._config.with_values(values).without_batch_shards()

    def _use_objective(self, objective: Objective) -> None:
        if self._settings.objective.first.metric == _DEFAULT_OBJECTIVE:
            self._objective, self._own_best = objective, {}
            self._folder.update(objective=objective)

    def _hardware_for(self, config: Config, model: keras.Model) -> Hardware:
        hardware = self._hardware or Hardware.claim(config.settings)
        if model.distribute_strategy is not hardware.backend.strategy:
            raise ConfigError("The script has made its model under a strategy of its own.")
        return hardware

    def _require_keras_will_do(self, place: Place, error: Exception) -> None:
        if getattr(error, "reason_code", None) is ReasonCode.DATA_CHANGED:
            raise ConfigError(
                f"The script's call {place.number} of fit is given other data than before. "
                "Restore the data, or start a new run.",
                reason_code=ReasonCode.DATA_CHANGED,
            ) from error
        if "pinned" in place.record:
            raise ConfigError(f"Stage {place.number} cannot go on as it began. {error}") from error
        needs_engine = list(find_inapplicable(self._settings))
        if needs_engine and isinstance(error, TrialrunError):
            raise ConfigError(
                f"{error} Keras's own fit cannot stand in, as it lacks {', '.join(needs_engine)}."
            ) from error
        if needs_engine:
            raise error

    def _store_pins(self, built: Config) -> None:
        """The first stage's choice of hardware holds for a resume."""
        pinned = {k: v for k, v in built.tree["pinned"].items() if k not in _OF_A_STAGE}
        self._folder.write_config(self._config.with_values({"pinned": pinned}))

    def _train_on_engine(self, stage: Stage) -> keras.callbacks.History:
        self._stage = stage
        stage.inexact_because += self._inexact_because
        with self._signals, self._seeds.in_stage(), self._logging.in_stage(stage.metric_names):
            stop = stage.train(self._pause, self._watchers)
        if not stop.status.is_success:
            self._leave(stop)
        if self._signals.stop:
            self._leave(self._signals.stop)
        return stage.hand_back()

    def _train_under_keras(
        self, place: Place, keras_fit: KerasFit, model: keras.Model, call: FitCall
    ) -> Any:
        self._stage = stage = KerasStage(place, self._objective, self._follow)
        callbacks, self._own_best = call.callbacks, {}
        if isinstance(callbacks, keras.callbacks.CallbackList):
            stage.set_model(model)
            callbacks.callbacks.append(stage)
        else:
            callbacks = [*keras.tree.flatten(callbacks or []), stage]
        with self._logging.in_stage(stage.metric_names):
            return keras_fit(model, **vars(call.for_keras()) | {"callbacks": callbacks})

    def _follow_own(self, step: int, metrics: dict[str, float]) -> None:
        """Until there is a `fit`, what the script logs is all that tells how it stands."""
        if self._stage is None:
            loss = next((name for name in _OWN_LOSSES if name in self._journal.latest), None)
            if loss and loss != self._objective.metric:
                self._use_objective(Objective(loss, "min"))
            self._follow(Report(step, None, dict(metrics)))

    def _follow(self, report: Report) -> None:
        """Record a step that no session records, and leave if the run is to stop there."""
        metric, cost = self._objective.metric, self._objective.cost
        self._own_step = max(self._own_step, report.step)
        if cost(value := report.metrics.get(metric)) < cost(self._own_best.get("value")):
            self._own_best = {"step": report.step, "value": value}
            report.metrics |= {f"best/{metric}": self._own_best["value"], "best/step": report.step}
        if report.metrics:
            self._journal.append(report.step, report.metrics)
        if report.metrics and time.monotonic() - self._updated > _SECONDS_BETWEEN_RESULTS:
            self._updated = time.monotonic()
            self._folder.update(step=report.step, metrics=self._journal.latest, best=self._own_best)
        self._leave_if_asked(report)

    def _leave_if_asked(self, report: Report) -> None:
        for hook in (*self._watchers, self._pause):
            if stop := hook(report):
                self._leave(stop)

    def _finish(self, stop: Stop | None, names: Mapping[str, Any]) -> Result:
        stage = self._stage
        own: dict[str, Any] = {"step": self._own_step, "best": self._own_best}
        progress = stage.progress() if stage else own
        if stop and not stop.status.is_final:
            if not isinstance(stage, Stage) and stop.status is not Status.FAILED:
                say("No checkpoint holds this training, so it starts again on a resume.")
            return self._folder.end(stop, metrics=self._journal.latest, **progress)
        if not stop:
            progress["best"] = self._score(names, progress["best"])
        stop = stop or Stop("the script ended", Status.FINISHED)
        if stage:
            return stage.finish(stop, progress["best"])
        self._journal.end_at(self._own_step)
        self._journal.commit()
        return self._folder.end(stop, metrics=self._journal.latest, **progress)

    def _score(self, names: Mapping[str, Any], best: dict[str, Any]) -> dict[str, Any]:
        """The objective of a script that has ended. `best` is that of its training."""
        left = {f"script/{name}": _as_number(value) for name, value in names.items()}
        left = {name: value for name, value in left.items() if value is not None}
        wanted = {name: left[name] for name in self._settings.objective.metric if name in left}
        self._journal.append(self._step, wanted)
        metric, latest = self._objective.metric, self._journal.latest
        if metric.startswith("script/") or best.get("value") is None:
            best = {"step": best.get("step") or self._step, "value": latest.get(metric)}
        is_default = self._settings.objective.metric == [_DEFAULT_OBJECTIVE]
        wanted_names = [metric] if is_default else self._settings.objective.metric
        if missing := [name for name in wanted_names if name not in (*latest, *MODEL_SIZES)]:
            known = sorted(name for name in {*left, *latest} if not journal.is_timing(name))
            problem = (
                f"The script ended without objective.metric={missing[0]}. Choose from: "
                f"{', '.join(known) or 'whatever it comes to log with MLflow'}."
            )
            if not is_default:
                raise ConfigError(problem, reason_code=ReasonCode.NO_OBJECTIVE)
            if self._folder.sweep:  # It may only be meant to write its files.
                warn(problem)
        return best


@contextmanager
def _replacing_fit(fit: Callable[[KerasFit, keras.Model, FitCall], Any]) -> Iterator[None]:
    """In Keras's trainer, so that a subclass's own `fit` still wraps it."""
    trainer = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))
    keras_fit, thread = trainer.fit, threading.current_thread()

    @wraps(keras_fit)
    def replaced(*arguments: Any, **options: Any) -> Any:
        if threading.current_thread() is not thread:
            return keras_fit(*arguments, **options)
        given = inspect.signature(keras_fit).bind(*arguments, **options).arguments
        return fit(keras_fit, given.pop("self"), FitCall(**given))

    trainer.fit = replaced
    try:
        yield
    finally:
        trainer.fit = keras_fit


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


def _as_number(value: object) -> float | None:
    with suppress(TypeError, ValueError):
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            return float(value)  # type: ignore[arg-type]
    return None
