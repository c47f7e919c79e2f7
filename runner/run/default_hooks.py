"""The hooks that measure a run or steer it. They write nothing, so a replay can use them too."""

from collections.abc import Callable, Iterator

from runner.config.settings import DiagnosticsSettings
from runner.core.hook import Report
from runner.core.state import Parts
from runner.hooks.diagnostics import LossAverages, Resources, Tensors, Throughput
from runner.hooks.selection import BestWeights, EarlyStopping
from runner.hooks.stopping import agreed, chiefs_value
from runner.hooks.summary import RunningSummary, Summary
from runner.hooks.updates import periodic_updates
from runner.keras_fit.callbacks import KerasCallbacks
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
        *,
        may_write: bool = False,
    ) -> None:
        """With `may_write`, the Keras callbacks that write files are called too."""
        self._build, self._settings = build, build.config.settings
        trainer, train, self._epoch = build.trainer, self._settings.train, build.steps_per_epoch
        self._logging = [train.log_every]
        if trainer.engine.has_running_metrics:  # They are complete at the end of an epoch.
            self._logging.append(self._epoch)
        self._evaluating = train.eval_every or self._epoch
        self._parts: dict[str, object] = {
            "trainer": trainer,
            "source": trainer.source,
            "decay": build.decay,
        }
        self.callbacks: KerasCallbacks | None = None
        if callbacks := {own.key: own.hook for own in build.hooks if own.is_callback}:
            self._parts["callbacks"] = self.callbacks = KerasCallbacks(
                trainer, callbacks, self._epoch, build.length, may_write=may_write
            )
        self._measure = [
            *periodic_updates(trainer),
            *self._summary(),
            *self._diagnostics(diagnostics, on_histograms),
            Scheduled(Resources(), self._logging),
            *self._evaluation(),
            *self._users(),
        ]
        self._judge = list(self._judges())
        self.state = Parts(self._parts)

    def followed_by(self, *record: Scheduled) -> Hooks:
        ending = Scheduled(self._end_callbacks)
        return Hooks(self._measure, self._judge, [ending, *record], [self._before])

    def _before(self, step: int) -> None:
        if step % self._epoch == 0:
            self._build.trainer.engine.start_epoch()
        if self.callbacks:
            self.callbacks.before(step)

    def _summary(self) -> Iterator[Scheduled]:
        trainer = self._build.trainer
        summary = (
            RunningSummary(trainer) if trainer.engine.has_running_metrics else Summary(trainer)
        )
        self._parts["summary"] = summary
        yield Scheduled(summary.collect, always=True)
        yield Scheduled(summary, self._logging)

    def _evaluation(self) -> Iterator[Scheduled]:
        """The evaluation, with the calls that Keras callbacks get before and after it."""
        evaluation, callbacks = self._build.evaluation, self.callbacks
        if callbacks is None:
            yield Scheduled(evaluation, [self._evaluating])
            return
        collective = self._build.backend.collective
        each_batch = [1] if callbacks.by_batch else []
        yield Scheduled(agreed(callbacks.after, collective), each_batch, always=True)
        # Callbacks are shown scores only at the end of an epoch.
        also = [self._epoch] if self._evaluating % self._epoch else []
        yield Scheduled(callbacks.around(evaluation), [self._evaluating, *also])
        yield Scheduled(agreed(callbacks.end_epoch, collective), [self._epoch])

    def _users(self) -> Iterator[Scheduled]:
        for own in self._build.hooks:
            if not own.is_callback:
                self._parts[own.key] = own.hook
                intervals = [own.every] if own.every else [*self._logging, self._evaluating]
                yield Scheduled(agreed(own, self._build.backend.collective), intervals)

    def _judges(self) -> Iterator[Scheduled]:
        build, objective = self._build, self._settings.objective.first
        engine, collective = build.trainer.engine, build.backend.collective
        section = objective.metric.partition("/")[0]
        interval = {"val": self._evaluating, "train": self._logging[-1]}.get(section, 1)
        is_by_epoch = engine.has_running_metrics and section == "train"
        self.selection = BestWeights(engine, objective, self._epoch if is_by_epoch else 1)
        observer, first_step = getattr(build.decay, "observe", None), engine.method.learner.ready_at
        limit = self._settings.train.patience
        patience = EarlyStopping(objective, interval, limit, observer, first_step)
        self._parts |= {"selection": self.selection, "patience": patience}
        # Scores are the same on every worker. A timing or a hook's own metric may not be.
        if collective.size > 1 and section != "val":
            yield Scheduled(chiefs_value(objective.metric, collective), always=True)
        yield Scheduled(patience, always=True)
        yield Scheduled(self.selection, always=True)

    def _end_callbacks(self, report: Report) -> None:
        """Weights that a callback puts in place at the end are the run's result, as under `fit`."""
        metric = self._settings.objective.first.metric

        def keep(step: int) -> None:
            value = self._build.evaluation.metrics("val").get(metric, self.selection.value)
            self.selection.keep(step, value)
            if value is not None:
                report.metrics |= {f"best/{metric}": value, "best/step": step}

        if self.callbacks:
            self.callbacks.end(report, keep)

    def _diagnostics(
        self, wanted: DiagnosticsSettings, on_histograms: OnHistograms | None
    ) -> Iterator[Scheduled]:
        trainer = self._build.trainer
        if not trainer.engine.shows_gradients:
            wanted = wanted.model_copy(update={"loss_averages": False, "gradient_norms": False})
        if wanted.loss_averages:
            self._parts["loss_averages"] = averages = LossAverages(trainer, trainer.engine.terms)
            yield Scheduled(averages.collect, always=True)
            yield Scheduled(averages, self._logging)
        if wanted.throughput:
            yield Scheduled(Throughput(trainer), self._logging)
        if wanted.update_ratios or wanted.gradient_norms or wanted.histograms:
            length = self._settings.pinned.schedule_steps or self._build.length
            often = max(1, min(_MOST_STEPS_BETWEEN_INSPECTIONS, length // _FEWEST_INSPECTIONS))
            trainer.inspect_every = wanted.every or often
            keep = on_histograms if wanted.histograms else None
            tensors = Tensors(
                trainer, bool(wanted.update_ratios), bool(wanted.gradient_norms), keep
            )
            yield Scheduled(tensors, always=True)
