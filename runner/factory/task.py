"""Making the task, which for a compiled model is the model's own."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import keras

from runner.config.settings import Target
from runner.config.targets import as_config_error, instantiate, locate
from runner.core.spec import GIVEN, Spec
from runner.core.task import Task
from runner.errors import ConfigError, raise_all
from runner.factory.validation import probe_model, require_fit
from runner.nn.keras_internals import compile_arguments, overrides
from runner.tasks.keras_parts import find_class
from runner.usercode.user_code import is_ours

_AUTO, _COMPILED = "runner.tasks.auto.auto", "runner.keras_fit.compiled.Compiled"
# The other kinds need a task that knows their workload.
_KINDS_FOR_KERAS = (GIVEN, "class", "value", "labels", "pixels")
_OWN_METHODS = ("compute_loss", "compute_metrics", "train_step", "test_step")


def new_task(node: Target, spec: Spec) -> Task:
    task = instantiate("task", _with_functions(_without_unused(node)), spec=spec)
    if not isinstance(task, Task):
        raise ConfigError(
            f"task._target_ returned a {type(task).__name__}. A task has terms, metrics, "
            "output_shape, losses(batch, outputs) and score(predictions)."
        )
    return task


def _without_unused(node: Target) -> Target:
    """A setting that is null reaches a task only if the task has a parameter of that name."""
    taken = inspect.signature(locate("task", node.target)).parameters
    kept = {k: v for k, v in node.arguments.items() if v is not None or k in taken}
    return Target(_target_=node.target, **kept)


def make_task_for_objectives(
    make: Callable[[Target], Task], node: Target, spec: Spec, objectives: Iterable[str]
) -> Task:
    """The task that `make` gives, with any Keras metric that an objective names and it lacks."""
    task, given = make(node), node.arguments.get("metrics") or []
    names = [metric.removeprefix("val/") for metric in objectives if metric.startswith("val/")]
    missing = [name for name in names if name not in task.metrics and _suits_targets(name, spec)]
    takes_a_list = "metrics" in node.arguments and not isinstance(given, dict)
    if not (missing and takes_a_list and is_ours(node.target)):
        return task
    metrics = [*(given if isinstance(given, list) else [given]), *missing]
    return make(Target(_target_=node.target, **node.arguments | {"metrics": metrics}))


def _suits_targets(metric: str, spec: Spec) -> bool:
    """Keras would compute an AUC of a regression's outputs without complaint."""
    kind = find_class(keras.metrics, metric)
    return kind is not None and (spec.target != "value" or "regression" in kind.__module__)


def has_own_loss(model: keras.Model) -> bool:
    """Whether the model tells Keras how to train or score it."""
    arguments = compile_arguments(model)
    is_told = any(arguments.get(name) for name in ("loss", "metrics", "weighted_metrics"))
    return is_told or any(overrides(model, method) for method in _OWN_METHODS)


def can_test(model: keras.Model) -> bool:
    """Whether the model has its own `test_step`, or the call and the loss that Keras's needs."""
    has_loss = bool(getattr(model, "loss", None)) or overrides(model, "compute_loss")
    return overrides(model, "test_step") or (
        overrides(model, "call") and model.compiled and has_loss
    )


def follows_keras(node: Target, model: keras.Model) -> bool:
    """Whether the loss is to get the targets and the outputs as they are, as under `fit`."""
    if node.target != _AUTO:
        return False
    loss = _with_functions(node).arguments.get("loss")
    return model.compiled or has_own_loss(model) or isinstance(loss, dict | partial)


def is_keras_task(node: Target, spec: Spec, model: keras.Model) -> bool:
    is_given = node.target == _AUTO and spec.target == GIVEN
    return is_given or (follows_keras(node, model) and spec.target in _KINDS_FOR_KERAS)


def make_task(
    node: Target,
    spec: Spec,
    model: keras.Model,
    *,
    is_users: bool = True,
    batch_size: int = 2,
    original: keras.Model | None = None,
) -> Task:
    """The task, checked against the model and adapted to it.

    If a learner has rebuilt the model, it is the `original` that was compiled.
    """
    original = original or model
    if not is_keras_task(node, spec, original):
        task = new_task(node, spec)
        require_fit(model, spec, task, may_end_in_activation=is_users, batch_size=batch_size)
        return task
    compiled: Task = instantiate(
        "task",
        Target(_target_=_COMPILED, **_arguments_for_compiled(_with_functions(node).arguments)),
        spec=spec,
        model=model,
        probe=probe_model(model, spec, batch_size),
        compiled=compile_arguments(original),
    )
    return compiled


def _arguments_for_compiled(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that only our own tasks have, none of which may be on."""
    own = arguments.keys() - inspect.signature(locate("task", _COMPILED)).parameters
    raise_all(
        f"task.{name} does not reach into a model's own loss and metrics. Set it to null, or "
        "choose task=classification or task=regression."
        for name in sorted(own)
        if arguments[name] is not None and arguments[name] is not False
    )
    return {name: value for name, value in arguments.items() if name not in own}


def _with_functions(node: Target) -> Target:
    arguments = node.arguments
    for name in arguments.keys() & {"loss", "metrics"}:
        arguments[name] = _instantiate_parts(f"task.{name}", arguments[name])
    return Target(_target_=node.target, **arguments)


def _instantiate_parts(key: str, value: Any) -> Any:
    """A `_target_` that is a function of `y_true` and `y_pred` is not called, but passed on."""
    if isinstance(value, list):
        return [_instantiate_parts(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _instantiate_parts(f"{key}.{name}", item) for name, item in value.items()}
    node = Target.model_validate(value)
    function = locate(key, node.target)
    if not inspect.isclass(function):
        with as_config_error(f"{key} ({node.target}) does not take these arguments"):
            signature = inspect.signature(function)
            given = signature.bind_partial(**node.arguments).arguments
        missing = [
            name
            for name, parameter in signature.parameters.items()
            if name not in given
            and parameter.default is parameter.empty
            and parameter.kind is not parameter.VAR_KEYWORD
        ]
        if len(missing) == 2:
            return update_wrapper(partial(function, **node.arguments), function)
    return instantiate(key, node)
