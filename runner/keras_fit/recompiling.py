"""Following a callback that freezes or unfreezes layers, sets them up, or compiles the model."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.config.targets import as_config_error
from runner.core.state import State
from runner.errors import ConfigError
from runner.keras_fit.compiled import Compiled
from runner.keras_fit.schedule import KerasSchedule
from runner.nn.keras_internals import all_layers, compilation, compile_arguments
from runner.nn.optimizers import inner_optimizers, peak_rate
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.training.schedules import Schedule
from runner.training.trainer import Trainer

_PLAIN = int | float | str | np.bool_ | np.integer | np.floating | None


class Recompiler:
    """Traces the step again after such a change. Its state is the trainer's, with the changes."""

    def __init__(
        self, trainer: Trainer, evaluation: Evaluation, decay: Schedule, callbacks: Iterable[object]
    ) -> None:
        self._trainer, self._evaluation, self._model = trainer, evaluation, trainer.engine.model
        self._has_keras_schedule = isinstance(decay, KerasSchedule)
        self._modules = [sys.modules.get(type(callback).__module__) for callback in callbacks]
        self._parts = [self._model, *all_layers(self._model), *self._model.weights]
        """All that has a `trainable`. Each comes before those whose flags it sets."""
        losses = keras.tree.flatten(compile_arguments(self._model).get("loss"))
        self._holders = [self._model, *all_layers(self._model), *losses]
        self._changes: State = {}
        self.inexact_because: list[str] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """Enter this around the calls, and around `expose_optimizer`."""
        model, flags = self._model, self._flags()
        compiled, function = compilation(model), model.train_function
        attributes = self._attributes()
        yield
        is_compiled = compilation(model) is not compiled
        changes: State = {"trainable": self._flags()}
        if new := {at: now for at, now in self._attributes().items() if attributes.get(at) != now}:
            changes["attributes"] = self._changes.get("attributes", {}) | new
        if is_compiled:
            changes["compile"] = json.dumps(model.get_compile_config(), default=repr)
        if is_compiled or model.train_function is not function:
            changes["is_remade"] = True
        if changes != {"trainable": flags}:
            self._changes = self._changes | changes
            self._retrace(is_compiled=is_compiled)

    def _flags(self) -> list[bool]:
        return [bool(part.trainable) for part in self._parts]

    def _attributes(self) -> dict[str, str]:
        """The plain ones, before the first step. Only then does `fit` trace them into its graph."""
        return {
            f"{index} {name}": json.dumps(value, default=np.generic.item)
            for index, holder in enumerate([] if self._trainer.step else self._holders)
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, _PLAIN) and name[0] != "_" and name != "stop_training"
        }

    def _retrace(self, *, is_compiled: bool) -> None:
        trainer, engine, evaluation = self._trainer, self._trainer.engine, self._evaluation
        with as_config_error("The model cannot be trained as a callback has left it"):
            if is_compiled and isinstance(engine, Engine):
                self._take_compile_arguments(engine)
            engine.retrace()
            trainer.prepare_feed()
            if engine.step_config.may_switch_xla:  # XLA may lack an op of the new step.
                trainer.set_xla(engine.step_config.xla)
            if not tf.config.functions_run_eagerly():
                trainer.trace()  # Only the graph knows all the variables that a checkpoint fills.
            evaluation.scorer = engine.make_evaluation(
                engine.backend, trainer.source, evaluation.batch_size
            ).scorer

    def _take_compile_arguments(self, engine: Engine) -> None:
        trainer, arguments = self._trainer, compile_arguments(self._model)
        if isinstance(engine.task, Compiled):
            engine.task.compile(arguments)
        elif arguments["loss"] is not None:
            raise ConfigError(
                "A callback compiled the model with a loss, but the run's loss comes from task. "
                "Compile the model before training too, and leave task out."
            )
        optimizer = getattr(arguments["optimizer"], "inner_optimizer", arguments["optimizer"])
        if optimizer is engine.optimizer:
            return
        if any(each.use_ema for each in inner_optimizers(optimizer)) and not engine.step_config.ema:
            raise ConfigError(
                "A callback compiled the model with use_ema, but the run began without an average. "
                "Give the first optimizer use_ema too, or set train.ema."
            )
        engine.use_optimizer(optimizer)
        trainer.hyperparams = replace(trainer.hyperparams, lr=peak_rate(optimizer))
        if self._has_keras_schedule:  # It went with the earlier optimizer.
            trainer.hyperparams = replace(trainer.hyperparams, schedule=lambda _: 1.0)

    def get_state(self) -> State:
        return self._trainer.get_state() | ({"changes": self._changes} if self._changes else {})

    def set_state(self, state: State) -> None:
        self._trainer.set_state(self._make_changes(state))

    def restore(self, state: State) -> None:
        """Go back to a state of this same step. The data is left where it is."""
        self._trainer.engine.set_state(self._make_changes(state)["engine"])

    def _make_changes(self, state: State) -> State:
        """Make those that the state has. Return as much of it as then fits the engine."""
        changes = state.get("changes")
        if not changes or (changes == self._changes and changes["trainable"] == self._flags()):
            return state
        for part, flag in zip(self._parts, changes["trainable"], strict=True):
            part.trainable = flag
        for place, value in changes.get("attributes", {}).items():
            index, name = place.split(maxsplit=1)
            setattr(self._holders[int(index)], name, json.loads(value))
        wanted, present = changes.get("compile"), self._changes.get("compile")
        is_compiled = wanted not in (None, present) and self._compile(json.loads(wanted))
        self._changes = changes | {"compile": wanted if is_compiled else present}
        self._retrace(is_compiled=is_compiled)
        if self._changes["compile"] == wanted:
            if changes.get("is_remade") and not self.inexact_because:
                self.inexact_because = ["a callback had compiled the model again"]
            return state
        self.inexact_because = [
            "a callback had compiled the model with arguments that cannot be loaded, so it goes on "
            "as it was compiled at the start, with a fresh optimizer"
        ]
        kept = {name: state["engine"][name] for name in ("weights", "average")}
        return {"step": state["step"], "engine": self._trainer.engine.get_state() | kept}

    def _compile(self, config: Any) -> bool:
        """Whether the config could be loaded, with the names that the callbacks' modules have."""
        modules = [sys.modules.get(type(self._model).__module__), *self._modules]
        names = {name: x for module in filter(None, modules) for name, x in vars(module).items()}
        try:
            with self._trainer.engine.backend.strategy.scope():
                self._model.compile(**keras.saving.deserialize_keras_object(config, names))
        except (TypeError, ValueError):
            return False
        return True
