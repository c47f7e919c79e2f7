"""The one training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.core.hook import Hook, Report
from runner.core.status import EXIT_DIVERGED, Status, Stop
from runner.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A hook that is due at the multiples of its intervals, and at the run's last step."""

    hook: Hook
    intervals: Sequence[int] = ()
    always: bool = False
    """Also due after every execution, wherever that happens to end."""
    steps: Sequence[int] = ()
    """Single steps at which an execution must end, for a hook that is `always` due."""

    def is_due(self, report: Report) -> bool:
        if self.always or report.is_last:
            return True
        step = report.stage_step
        return report.stop is None and any(step % every == 0 for every in self.intervals)


@dataclass(frozen=True)
class Hooks:
    """The hooks of a run, in the order in which they are called."""

    metric_hooks: Sequence[Scheduled]
    stopping_hooks: Sequence[Scheduled]
    """Early stopping and the choice of the best weights. They see all of a step's metrics."""
    logging_hooks: Sequence[Scheduled] = ()
    before: Sequence[Callable[[int], None]] = ()
    """These are given the step before every execution."""
    first_step: int = 0
    """Where the trainer's step 0 stands in the run."""

    def next_due(self, step: int, length: int) -> int:
        hooks = (*self.metric_hooks, *self.stopping_hooks, *self.logging_hooks)
        multiples = ((step // every + 1) * every for hook in hooks for every in hook.intervals)
        marks = (mark for hook in hooks for mark in hook.steps if mark > step)
        return min([length, *multiples, *marks])


def train(trainer: Trainer, length: int, hooks: Hooks) -> Stop:
    """Train to step `length`, or until a hook or a non-finite step ends the run."""
    while True:
        for prepare in hooks.before:
            prepare(trainer.step)
        results = trainer.run_steps(until=hooks.next_due(trainer.step, length))
        step = hooks.first_step + trainer.step
        report = Report(step, trainer.engine.model, first_step=hooks.first_step)
        if results.non_finite:
            report.stop = _divergence(step + 1, results.non_finite)
        elif trainer.step == length:
            report.stop = Stop(f"reached step {step}", Status.FINISHED)

        # A hook that stops the run makes this its last step, at which the waiting ones are due too.
        waiting = _call_due(hooks.metric_hooks, report)
        waiting = _call_due(waiting, report)
        _call_due(hooks.stopping_hooks, report)
        _call_due(waiting, report)
        _call_due(hooks.logging_hooks, report)
        if report.stop:
            return report.stop


def _call_due(hooks: Sequence[Scheduled], report: Report) -> list[Scheduled]:
    """Call those that are due, and return the others."""
    due = [hook for hook in hooks if hook.is_due(report)]
    for scheduled in due:
        answer = scheduled.hook(report)
        report.stop = report.stop or answer
    return [hook for hook in hooks if hook not in due]


def _divergence(step: int, values: dict[str, float]) -> Stop:
    found = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in values.items())
    return Stop(f"step {step} was not finite ({found})", Status.DIVERGED, EXIT_DIVERGED)
