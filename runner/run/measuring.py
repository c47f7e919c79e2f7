"""The hooks that measure a run or steer it. They write nothing, so a replay can use them too."""

import math
from collections.abc import Callable

from runner.config.settings import DiagnosticsSettings
from runner.hooks.diagnostics import LossAverages, Tensors, Throughput
from runner.hooks.evaluation import Selection
from runner.hooks.resources import Resources
from runner.hooks.summary import Summary
from runner.run.build import Build
from runner.state import Parts
from runner.training.inspection import Histogram
from runner.training.loop import Scheduled

_MOST_STEPS_BETWEEN_INSPECTIONS = 1000
_FEWEST_INSPECTIONS = 10


class Measuring:
    def __init__(
        self,
        build: Build,
        diagnostics: DiagnosticsSettings,
        on_histograms: Callable[[int, dict[str, Histogram]], None] | None = None,
    ) -> None:
        settings, trainer, terms = build.config.settings, build.trainer, build.task.terms
        logging = [settings.train.log_every]
        evaluating = [settings.train.eval_every or build.steps_per_epoch]
        observer = getattr(build.decay, "observe", None)
        self.selection = Selection(
            trainer.engine, settings.objective.first, settings.train.patience, observer
        )
        summary = Summary(trainer, terms)
        parts = {
            "trainer": trainer,
            "decay": build.decay,
            "summary": summary,
            "selection": self.selection,
        }

        hooks = [Scheduled(summary.collect, always=True), Scheduled(summary, logging)]
        if diagnostics.loss_averages:
            parts["loss_averages"] = averages = LossAverages(trainer, terms)
            hooks += [Scheduled(averages.collect, always=True), Scheduled(averages, logging)]
        if diagnostics.throughput:
            hooks.append(Scheduled(Throughput(trainer), logging))
        if diagnostics.update_ratios or diagnostics.gradient_norms or diagnostics.histograms:
            trainer.inspect_every = diagnostics.every or _default_interval(build)
            on_histograms = on_histograms if diagnostics.histograms else None
            tensors = Tensors(
                trainer,
                bool(diagnostics.update_ratios),
                bool(diagnostics.gradient_norms),
                on_histograms,
            )
            hooks.append(Scheduled(tensors, always=True))
        hooks += [Scheduled(Resources(), logging), Scheduled(build.evaluation, evaluating)]
        for own in build.hooks:
            parts[own.key] = own.hook
            hooks.append(Scheduled(own, [own.every] if own.every else [*logging, *evaluating]))
        # The objective may come from any of them.
        hooks.append(
            Scheduled(self.selection, sorted({every for each in hooks for every in each.intervals}))
        )
        self.hooks, self.state = hooks, Parts(parts)


def _default_interval(build: Build) -> int:
    length = build.config.settings.pinned.schedule_steps or build.length
    return max(1, min(_MOST_STEPS_BETWEEN_INSPECTIONS, math.floor(length / _FEWEST_INSPECTIONS)))
