"""Applying `backend.xla` to a run's step, which `auto` traces first."""

import math
from weakref import WeakKeyDictionary

from runner.backends.xla import break_even_steps, count_weights
from runner.nn.step_cost import measure_step
from runner.nn.tensorflow_internals import run_xla_kernels_in_order
from runner.training.interface import AnyEngine
from runner.training.trainer import Trainer

_MOST_WEIGHTS_IN_ORDER = 200_000

_break_even: WeakKeyDictionary[AnyEngine, float] = WeakKeyDictionary()
"""A sweep's worker uses an engine for many trials."""


def choose_xla(trainer: Trainer, steps: int, pinned: bool | None) -> None:
    """`steps` counts all that the step will run, over every trial that shares it."""
    engine = trainer.engine
    step_config, backend = engine.step_config, engine.backend
    if not step_config.may_switch_xla:
        is_wanted = step_config.xla
    elif pinned is not None:
        is_wanted = pinned
    else:
        if engine not in _break_even:
            trainer.set_xla(False)
            cost = measure_step(trainer.trace(), trainer.hyperparams.batch_size)
            _break_even[engine] = break_even_steps(cost, engine.model, backend)
        is_wanted = steps >= _break_even[engine]
    is_on_one_cpu = backend.device_kind == "CPU" and backend.replicas == 1
    is_small = count_weights(engine.model) <= _MOST_WEIGHTS_IN_ORDER
    if is_wanted and step_config.fast_paths and is_on_one_cpu and is_small:
        run_xla_kernels_in_order()
    if step_config.may_switch_xla and is_wanted != engine.step_config.xla:
        trainer.set_xla(is_wanted)
        if is_wanted != engine.step_config.xla:
            _break_even[engine] = math.inf
