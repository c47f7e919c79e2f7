import inspect
import pkgutil
from typing import Any

from runner.core.constraints import Fraction, Name
from runner.core.spec import Spec
from runner.core.task import Task
from runner.core.workload import find_tasks
from runner.errors import raise_all
from runner.tasks.probabilistic import ClassWeights
from runner.tasks.regression import TargetTransform


def auto(
    spec: Spec,
    *,
    label_smoothing: Fraction,
    class_weights: ClassWeights,
    loss: Any = None,
    metrics: Any = None,
    from_logits: bool | None = None,
    positive: Name | None = None,
    auc: bool | None = None,
    threshold: Any = None,
    target_transform: TargetTransform = None,
    non_negative: bool | None = None,
) -> Task:
    """The task that fits the data's kind of target."""
    task = pkgutil.resolve_name(find_tasks()[spec.target])
    settings = {
        "label_smoothing": label_smoothing or None,
        "class_weights": class_weights,
        "loss": loss,
        "metrics": metrics or None,
        "from_logits": from_logits,
        "positive": positive,
        "threshold": threshold,
        "target_transform": target_transform,
    }
    parameters = inspect.signature(task).parameters
    given = {name: value for name, value in settings.items() if value is not None}
    raise_all(
        f"task.{name} means nothing for targets of the kind {spec.target}. Leave it out."
        for name in sorted(given.keys() - parameters)
    )
    # A preset sets these before the kind of target is known.
    offered = {"auc": auc, "non_negative": non_negative}
    made: Task = task(spec, **given, **{key: offered[key] for key in offered.keys() & parameters})
    return made
