"""Making the source and the task, whether for a run or to score a trained model."""

import inspect
from typing import Any, Unpack

import keras

from runner.config.settings import Settings, Target
from runner.config.targets import as_config_error, instantiate, locate
from runner.core.source import Context, Source
from runner.core.spec import Spec, TargetKind
from runner.core.task import Task
from runner.datasets.splits import Splitting
from runner.datasets.users import as_source
from runner.errors import ConfigError
from runner.utils.user_code import is_ours


def wanted_by(task: Target) -> TargetKind | None:
    return getattr(locate("task", task.target), "target", None)


def context_of(settings: Settings, pins: dict[str, Any] | None) -> Context:
    wanted, rules = wanted_by(settings.task), settings.pinned.rules
    return Context(wanted, settings.seed, settings.train.batch_size, pins or {}, rules=rules)


def open_source(data: Target, context: Context) -> Source:
    if is_ours(data.target):
        source: Source = instantiate("data", data, context=context)
        return source
    # The split is ours to make, unless the user's function asks for its settings.
    taken = inspect.signature(locate("data", data.target)).parameters
    ours = {key: data.arguments[key] for key in Splitting.__annotations__ if key in data.arguments}
    theirs = {
        key: value for key, value in data.arguments.items() if key in taken or key not in ours
    }
    splitting: Any = instantiate("data", Target(_target_=f"{__name__}._splitting", **ours))
    # For a dataset that shuffles itself.
    keras.utils.set_random_seed(splitting.get("split_seed", 0))
    given = instantiate("data", Target(_target_=data.target, **theirs))
    with as_config_error(f"What {data.target} returned cannot be used"):
        return as_source(given, context, splitting)


def _splitting(**settings: Unpack[Splitting]) -> Splitting:
    return settings


def new_task(node: Target, spec: Spec) -> Task:
    task = instantiate("task", node, spec=spec)
    if not isinstance(task, Task):
        raise ConfigError(
            f"task._target_ returned a {type(task).__name__}. A task has terms, metrics, "
            "output_shape, losses(batch, outputs) and score(predictions)."
        )
    return task
