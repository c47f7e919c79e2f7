"""What a source, a task or a learner does between executions."""

from collections.abc import Callable, Iterator

from runner.core.hook import Report
from runner.core.source import source_extras
from runner.core.status import Status
from runner.core.task import task_extras
from runner.training.loop import Scheduled
from runner.training.trainer import Trainer


def schedule_updates(trainer: Trainer) -> Iterator[Scheduled]:
    engine, source = trainer.engine, source_extras(trainer.source)
    task, learner = task_extras(engine.task), engine.method.learner

    def learn(report: Report) -> None:
        learner.update(report.stage_step)
        engine.refresh_eval_weights()

    if source.act_every:
        yield _strictly_every(
            source.act_every, lambda report: report.metrics.update(source.act(report.step))
        )
    if task.update_every:
        yield _strictly_every(task.update_every, lambda report: task.update(engine.train_weights))
    if learner.update_every:
        yield _strictly_every(learner.update_every, learn)


def _strictly_every(interval: int, action: Callable[[Report], None]) -> Scheduled:
    """Skips a last step between intervals, so that an extended run equals one that long."""

    def hook(report: Report) -> None:
        has_diverged = report.stop and report.stop.status is Status.DIVERGED
        if report.stage_step % interval == 0 and not has_diverged:
            action(report)

    return Scheduled(hook, [interval])
