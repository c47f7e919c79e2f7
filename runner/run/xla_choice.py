"""Applying `backend.xla` to a run's step, which `auto` traces first."""

import math
from contextlib import suppress
from types import SimpleNamespace

from runner.backends.xla import break_even_steps, count_weights
from runner.nn.step_cost import measure_step
from runner.nn.tensorflow_internals import run_xla_kernels_in_order
from runner.training.trainer import Trainer

_MOST_WEIGHTS_IN_ORDER = 200_000

_break_even: dict[tuple[str, int], float] = {}
"""Of the steps that this process has run, by their graph's key and their batch size."""
_latest = SimpleNamespace(xla=False)


def choose_xla(trainer: Trainer, steps: int, pinned: bool | None) -> None:
    """`steps` counts all that the step will run, over every trial that shares it."""
    engine = trainer.engine
    step_config, backend = engine.step_config, engine.backend
    if not step_config.may_switch_xla:
        is_wanted = step_config.xla
    elif pinned is not None:
        is_wanted = pinned
    else:
        break_even = _find_break_even(trainer)
        is_wanted = steps >= break_even
    is_on_one_cpu = backend.device_kind == "CPU" and backend.replicas == 1
    is_small = count_weights(engine.model) <= _MOST_WEIGHTS_IN_ORDER
    if is_wanted and step_config.fast_paths and is_on_one_cpu and is_small:
        run_xla_kernels_in_order()
    if step_config.may_switch_xla:
        trainer.set_xla(is_wanted)
        _latest.xla = engine.step_config.xla
        if pinned is None and (key := _key_of(trainer)):
            _break_even[key] = break_even if _latest.xla == is_wanted else math.inf


def _find_break_even(trainer: Trainer) -> float:
    """A sweep's trial most likely has the step of the one before, and then one trace will do."""
    engine = trainer.engine
    if _latest.xla:
        engine.set_xla(True)
        trainer.prepare_feed()
    with suppress(TypeError, ValueError):  # It may be XLA that it cannot be traced for.
        if (key := _key_of(trainer)) and key in _break_even:
            return _break_even[key]
    trainer.set_xla(False)
    trainer.trace()
    cost = measure_step(engine.feed.first_graph.traced, trainer.hyperparams.batch_size)
    return break_even_steps(cost, engine.model, engine.backend)


def _key_of(trainer: Trainer) -> tuple[str, int] | None:
    trainer.trace()
    key = trainer.engine.feed.first_graph.key
    return (key, trainer.hyperparams.batch_size) if key else None
