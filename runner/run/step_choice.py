"""Applying `backend.batch_shards` and `backend.xla` to a run's step, from its traced graph."""

from contextlib import suppress
from typing import NamedTuple, cast

from runner.backends.batch_shards import is_mostly_convolutions, shards_break_even_steps
from runner.backends.xla import break_even_steps
from runner.config.settings import Pinned, Switch
from runner.nn.step_cost import StepCost, measure_step
from runner.nn.tensorflow_internals import run_xla_kernels_in_order
from runner.nn.variables import count_weights
from runner.training.engine import Engine
from runner.training.trainer import Trainer

_MOST_WEIGHTS_IN_ORDER = 200_000


class _Measured(NamedTuple):
    cost: StepCost
    """That of the step with neither shards nor XLA."""
    xla: bool
    """Whether the graph that it is listed under is the one for XLA."""


_measured: dict[tuple[str, int], _Measured] = {}
"""The steps that this process has run, by their graph's key and batch size. The latest is last."""


def choose_step(trainer: Trainer, steps: int, shards: Switch, pinned: Pinned) -> None:
    """`steps` counts all that the step will run, over every trial that shares it."""
    engine, step_config = trainer.engine, trainer.engine.step_config
    can_shard = isinstance(engine, Engine) and step_config.most_batch_shards > 1
    may_shard = can_shard and pinned.batch_shards != 1
    is_open = step_config.may_switch_xla and pinned.xla is None
    xla = bool(pinned.xla) if step_config.may_switch_xla else step_config.xla
    if not (may_shard or is_open):
        _set_xla(trainer, xla)
        return
    cost = _find_cost(trainer, may_be_xla=is_open)
    if may_shard and _shard(trainer, cost, steps, shards is True or bool(pinned.batch_shards)):
        return
    if is_open:
        xla = steps >= break_even_steps(cost, engine.model, engine.backend)
    _set_xla(trainer, xla)
    _remember(trainer, cost)


def _find_cost(trainer: Trainer, *, may_be_xla: bool) -> StepCost:
    """A sweep's trial most likely has the step of the one before, and then one trace will do."""
    if may_be_xla and _measured and next(reversed(_measured.values())).xla:
        trainer.engine.set_xla(True)
        trainer.prepare_feed()
    with suppress(TypeError, ValueError):  # It may be XLA that it cannot be traced for.
        if (key := _key_of(trainer)) and key in _measured:
            return _measured[key].cost
    if may_be_xla:
        trainer.set_xla(False)
    trainer.trace()
    return measure_step(trainer.engine.feed.first_graph.traced, trainer.hyperparams.batch_size)


def _remember(trainer: Trainer, cost: StepCost) -> None:
    if key := _key_of(trainer):
        _measured.pop(key, None)
        _measured[key] = _Measured(cost, trainer.engine.step_config.xla)


def _key_of(trainer: Trainer) -> tuple[str, int] | None:
    """None if the graph holds state of its own."""
    trainer.trace(may_outline=True)
    key = trainer.engine.feed.first_graph.key
    return (key, trainer.hyperparams.batch_size) if key else None


def _shard(trainer: Trainer, cost: StepCost, steps: int, is_asked: bool) -> bool:
    """Return whether the step is now in batch shards."""
    engine = cast(Engine, trainer.engine)
    if not (is_asked or steps >= shards_break_even_steps(cost, count_weights(engine.model))):
        return False
    trainer.set_xla(False)
    # Shards run in a second runtime, which shares only the variables with the first.
    if not (_key_of(trainer) and cost.has_only_variables):
        return False
    batch = trainer.next_batch()
    convolutions_suffice = cost.convolves if is_asked else is_mostly_convolutions(cost)
    if not (convolutions_suffice or engine.keeps_rows_apart(batch)):
        return False
    _remember(trainer, cost)
    engine.shard(batch)
    trainer.prepare_feed()
    return True


def _set_xla(trainer: Trainer, xla: bool) -> None:
    engine = trainer.engine
    is_on_one_cpu = engine.backend.device_kind == "CPU" and engine.backend.replicas == 1
    is_small = count_weights(engine.model) <= _MOST_WEIGHTS_IN_ORDER
    if xla and engine.step_config.fast_paths and is_on_one_cpu and is_small:
        run_xla_kernels_in_order()
    if engine.step_config.may_switch_xla:
        trainer.set_xla(xla)
