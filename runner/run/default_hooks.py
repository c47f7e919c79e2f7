"""The hooks that measure a run or steer it. They write nothing, so a replay can use them too."""

from collections.abc import Callable, Iterator

from runner.config.settings import DiagnosticsSettings
from runner.core.state import Parts
from runner.hooks.diagnostics import LossAverages, Resources, Tensors, Throughput
from runner.hooks.selection import BestWeights, EarlyStopping
from runner.hooks.stopping import agreed, chiefs_value
from runner.hooks.summary import Summary
from runner.hooks.updates import periodic_updates
from runner.run.build import Build
from runner.training.inspection import Histogram
from runner.training.loop import Hooks, Scheduled

OnHistograms = Callable[[int, dict[str, Histogram]], None]

_MOST_STEPS_BETWEEN_INSPECTIONS = 1000
_FEWEST_INSPECTIONS = 10


class DefaultHooks:
    def __init__(
        self,
        build: Build,
        diagnostics: DiagnosticsSettings,
        on_histograms: OnHistograms | None = None,
    ) -> None:
        self._build, self._settings = build, build.config.settings
        trainer, train = build.trainer, self._settings.train
        objective = self._settings.objective.first
        self._logging, evaluating = train.log_every, train.eval_every or build.steps_per_epoch
        summary = Summary(trainer, trainer.engine.terms)
        self.selection = BestWeights(trainer.engine, objective)
        section = objective.metric.partition("/")[0]
        interval = {"val": evaluating, "train": self._logging}.get(section, 1)
        observer, learner = getattr(build.decay, "observe", None), trainer.engine.method.learner
        patience = EarlyStopping(objective, interval, train.patience, observer, learner.ready_at)
        self._parts: dict[str, object] = {
            "trainer": trainer,
            "source": trainer.source,
            "decay": build.decay,
            "summary": summary,
            "selection": self.selection,
            "patience": patience,
        }
        self._parts |= {own.key: own.hook for own in build.hooks}
        self._measure = [
            *periodic_updates(trainer),
            Scheduled(summary.collect, always=True),
            Scheduled(summary, [self._logging]),
            *self._diagnostics(diagnostics, on_histograms),
            Scheduled(Resources(), [self._logging]),
            Scheduled(build.evaluation, [evaluating]),
        ]
        collective = build.backend.collective
        for own in build.hooks:
            intervals = [own.every] if own.every else [self._logging, evaluating]
            self._measure.append(Scheduled(agreed(own, collective), intervals))
        self._judge = [Scheduled(patience, always=True), Scheduled(self.selection, always=True)]
        # Scores are the same on every worker. A timing or a hook's own metric may not be.
        if collective.size > 1 and not objective.metric.startswith("val/"):
            sharing = chiefs_value(objective.metric, collective)
            self._judge.insert(0, Scheduled(sharing, always=True))
        self.state = Parts(self._parts)

    def followed_by(self, *record: Scheduled) -> Hooks:
        return Hooks(self._measure, self._judge, record)

    def _diagnostics(
        self, wanted: DiagnosticsSettings, on_histograms: OnHistograms | None
    ) -> Iterator[Scheduled]:
        trainer = self._build.trainer
        if wanted.loss_averages:
            self._parts["loss_averages"] = averages = LossAverages(trainer, trainer.engine.terms)
            yield Scheduled(averages.collect, always=True)
            yield Scheduled(averages, [self._logging])
        if wanted.throughput:
            yield Scheduled(Throughput(trainer), [self._logging])
        if wanted.update_ratios or wanted.gradient_norms or wanted.histograms:
            length = self._settings.pinned.schedule_steps or self._build.length
            often = max(1, min(_MOST_STEPS_BETWEEN_INSPECTIONS, length // _FEWEST_INSPECTIONS))
            trainer.inspect_every = wanted.every or often
            keep = on_histograms if wanted.histograms else None
            tensors = Tensors(
                trainer, bool(wanted.update_ratios), bool(wanted.gradient_norms), keep
            )
            yield Scheduled(tensors, always=True)
