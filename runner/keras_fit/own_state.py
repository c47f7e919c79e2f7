"""Finding all that a model's own `train_step` keeps from one step to the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from runner.core.state import State
from runner.errors import WeightsError
from runner.nn.internals import overriding
from runner.training.captured import variables_of


class OwnState:
    """The variables of a model's own step, in the groups of a checkpoint."""

    def __init__(
        self, model: keras.Model, optimizers: dict[str, keras.Optimizer], touched: Iterable[Any]
    ) -> None:
        self.optimizers = optimizers
        """Those that make updates, by the attribute that holds each."""
        seen: set[int] = set()

        def new(variables: Iterable[Any]) -> list[tf.Variable]:
            found = {id(plain): plain for plain in map(_plain, variables) if id(plain) not in seen}
            seen.update(found)
            return list(found.values())

        # The keys are those of the checkpoint.
        self.groups = {
            "weights": new(model.weights),
            "optimizer": new(v for optimizer in optimizers.values() for v in optimizer.variables),
            "metrics": new(model.metrics_variables),
            "seeds": new(model.variables),
            "others": new(touched),
        }
        self.variables = [variable for group in self.groups.values() for variable in group]
        # A mask or a running minimum may be infinite from the start, and by design.
        self._checked = [
            variable
            for variable in self.groups["weights"] + self.groups["optimizer"]
            if variable.dtype.is_floating and np.isfinite(variable.numpy()).all()
        ]

    @classmethod
    def from_graph(cls, model: keras.Model, step: Any) -> Self:
        """From the traced step, which knows every variable that it uses, wherever that is kept."""
        touched = set(map(id, step.variables))
        optimizers = {
            name: optimizer
            for name, optimizer in optimizers_of(model).items()
            if any(id(variable.value) in touched for variable in optimizer.variables)
        }
        return cls(model, optimizers, variables_of(step))

    @classmethod
    def from_eager_step(cls, model: keras.Model, step: Callable[[], object]) -> Self:
        """For a step that cannot be traced: run it with its optimizers only building themselves."""
        found, used = optimizers_of(model), set()

        def only_build(name: str, _: object, gradients: Any, variables: Any = None) -> None:
            used.add(name)
            if not found[name].built:
                found[name].build(variables)

        before = [(variable, variable.numpy()) for variable in model.variables]
        with ExitStack() as stack:
            for name, optimizer in found.items():
                stack.enter_context(overriding(optimizer, "apply", partial(only_build, name)))
            step()
        for variable, value in before:
            variable.assign(value)
        model.reset_metrics()
        return cls(model, {name: found[name] for name in found if name in used}, [])

    def is_finite(self) -> tf.Tensor:
        each = [tf.reduce_all(tf.math.is_finite(variable)) for variable in self._checked]
        return tf.reduce_all([True, *each])

    def assign(self, state: State) -> None:
        for group, variables in self.groups.items():
            stored = [values.shape for values in state.get(group, [])]
            if stored != [tuple(variable.shape) for variable in variables]:
                raise WeightsError(
                    f"The checkpoint's {len(stored)} tensors of {group} do not match the model's "
                    f"{len(variables)}. Its code must have changed: restore that, or start a new "
                    "run with rerun."
                )
            for variable, value in zip(variables, state[group], strict=True):
                variable.assign(value)


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """The optimizers in the attributes of a model and its layers, and in containers there."""
    seen: set[int] = set()

    def walk(path: tuple[str, ...], value: object) -> Iterator[tuple[str, keras.Optimizer]]:
        if id(value) in seen:
            return
        seen.add(id(value))
        children: Iterable[tuple[object, object]] = ()
        if isinstance(value, keras.Optimizer):
            yield ".".join(path), value
        elif isinstance(value, Mapping):
            children = value.items()
        elif isinstance(value, list | tuple):
            children = enumerate(value)
        elif isinstance(value, keras.Layer):
            # Public attributes first, so that they give the names.
            children = sorted(vars(value).items(), key=lambda item: item[0].startswith("_"))
        for name, child in children:
            yield from walk((*path, str(name)), child)

    return dict(walk((), model))


def _plain(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
