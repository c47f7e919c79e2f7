from runner.constraints import Fraction, NonNegative
from runner.spec import Spec
from runner.tasks.classification import Classification
from runner.tasks.task import Task


def auto(spec: Spec, *, label_smoothing: Fraction, class_weights: list[NonNegative] | None) -> Task:
    """The task that fits the data's kind of target."""
    return Classification(spec, label_smoothing=label_smoothing, class_weights=class_weights)
