"""The one training loop."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runner.hooks.hook import Hook, Report
from runner.status import EXIT_DIVERGED, Status, Stop
from runner.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A hook that is due at the multiples of its intervals, and at the run's last step."""

    hook: Hook
    intervals: Sequence[int] = ()
    steps: Sequence[int] = ()
    """Single steps at which a graph call must end, for a hook that is `always` due."""
    always: bool = False
    """Also due after every graph call, wherever that happens to end."""

    def is_due(self, report: Report) -> bool:
        if self.always or report.is_last:
            return True
        return report.stop is None and any(report.step % every == 0 for every in self.intervals)


def train(
    trainer: Trainer, length: int, measuring: Sequence[Scheduled], recording: Sequence[Scheduled]
) -> Stop:
    """Train to step `length`, or until a hook or a non-finite step ends the run."""
    intervals = {every for each in (*measuring, *recording) for every in each.intervals}
    marks = {length, *(step for each in (*measuring, *recording) for step in each.steps)}
    while True:
        multiples = ((trainer.step // every + 1) * every for every in intervals)
        stretch = trainer.advance(
            until=min(step for step in (*marks, *multiples) if step > trainer.step)
        )
        report = Report(trainer.step, trainer.engine.model)
        if stretch.refused:
            report.stop = _divergence(trainer.step + 1, stretch.refused)
        elif trainer.step == length:
            report.stop = Stop(f"reached step {length}", Status.FINISHED)

        due = [each for each in measuring if each.is_due(report)]
        _call(due, report)
        # A hook may just have made this the last step, which all the others must then see.
        _call([each for each in measuring if each not in due and each.is_due(report)], report)
        _call([each for each in recording if each.is_due(report)], report)
        if report.stop:
            return report.stop


def _call(hooks: Iterable[Scheduled], report: Report) -> None:
    for each in hooks:
        answer = each.hook(report)
        report.stop = report.stop or answer


def _divergence(step: int, values: dict[str, float]) -> Stop:
    found = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in values.items())
    return Stop(f"step {step} was not finite ({found})", Status.DIVERGED, EXIT_DIVERGED)
