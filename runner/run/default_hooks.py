"""The hooks that measure a run or steer it. They write nothing, so a replay can use them too."""

from collections.abc import Callable, Iterator

from runner.config.settings import DiagnosticsSettings
from runner.core.hook import Report
from runner.core.state import Parts
from runner.hooks.diagnostics import LossAverages, Resources, Tensors, Throughput
from runner.hooks.selection import BestWeights, EarlyStopping
from runner.hooks.stopping import share_chiefs_value, share_stop
from runner.hooks.summary import EpochMeans, RunningSummary, Summary
from runner.hooks.updates import schedule_updates
from runner.keras_fit.callbacks import KerasCallbacks, Training, choose_callbacks
from runner.keras_fit.fit_callbacks import FitCallbacks
from runner.keras_fit.recompiling import Recompiler
from runner.run.build import Build
from runner.store.copies import Copies
from runner.store.folder import Folder
from runner.training.inspection import Histogram
from runner.training.loop import Hooks, Scheduled
from runner.utils.global_draws import GlobalDraws
from runner.utils.randomness import generator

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
        folder: Folder | None = None,
        may_write: bool = False,
    ) -> None:
        """With `may_write`, the Keras callbacks that write files are called too.

        `folder` has the copies of what they changed around themselves.
        """
        self._build, self._settings = build, build.config.settings
        trainer, train, self._epoch = build.trainer, self._settings.train, build.steps_per_epoch
        self._log_intervals = [train.log_every]
        if trainer.engine.has_running_metrics:  # They are complete at the end of an epoch.
            self._log_intervals.append(self._epoch)
        self._eval_interval = train.eval_every or self._epoch
        self.parts: dict[str, object] = {
            "trainer": trainer,
            "source": trainer.source,
            "decay": build.decay,
        }
        self._means = EpochMeans(trainer, self._epoch)
        self._draws = GlobalDraws(int(generator(self._settings.seed, "hooks").integers(2**31)))
        if build.hooks or build.call:
            self.parts["draws"] = self._draws
        self.callbacks: KerasCallbacks | None = None
        callbacks = {own.key: own.hook for own in build.hooks if own.is_callback}
        if callbacks or build.call:
            recompiler = Recompiler(trainer, build.evaluation, build.decay, callbacks.values())
            # The other workers have no copies, and all must go on from the same values.
            copies = Copies(folder if build.backend.collective.size == 1 else None, may_write)
            training = Training(
                trainer, recompiler, self._means, self._draws, copies, self._epoch, build.length
            )
            self.callbacks = (
                FitCallbacks(training, callbacks, build.call)
                if build.call
                else KerasCallbacks(training, choose_callbacks(callbacks, may_write=may_write))
            )
            self.parts |= {"trainer": recompiler, "callbacks": self.callbacks}
        self._metric_hooks = [
            *schedule_updates(trainer),
            *self._make_summary_hooks(),
            *self._make_diagnostic_hooks(diagnostics, on_histograms),
            Scheduled(Resources(), self._log_intervals),
            *self._make_evaluation_hooks(),
            *self._make_user_hooks(),
        ]
        self._stopping_hooks = list(self._make_stopping_hooks())
        self.state = Parts(self.parts)

    def make_hooks(self, *logging_hooks: Scheduled) -> Hooks:
        ending = Scheduled(self._end_callbacks)
        return Hooks(
            self._metric_hooks,
            self._stopping_hooks,
            [ending, *logging_hooks],
            [self._before],
            self._build.first_step,
        )

    def _before(self, step: int) -> None:
        if step % self._epoch == 0:
            self._build.trainer.engine.start_epoch()
        if self.callbacks:
            self.callbacks.before(step)

    def _make_summary_hooks(self) -> Iterator[Scheduled]:
        trainer = self._build.trainer
        is_running = trainer.engine.has_running_metrics
        if is_running or self.callbacks:
            self.parts["epoch_means"] = self._means
            yield Scheduled(self._means.collect, always=True)
        summary = RunningSummary(trainer, self._means) if is_running else Summary(trainer)
        self.parts["summary"] = summary
        yield Scheduled(summary.collect, always=True)
        yield Scheduled(summary, self._log_intervals)

    def _make_evaluation_hooks(self) -> Iterator[Scheduled]:
        """The evaluation, with the calls that Keras callbacks get before and after it."""
        evaluation, callbacks = self._build.evaluation, self.callbacks
        if callbacks is None:
            yield Scheduled(evaluation, [self._eval_interval])
            return
        collective = self._build.backend.collective
        each_batch = [1] if callbacks.by_batch else []
        profiled = range(1, max(callbacks.profiled.values(), default=0) + 1)
        after = share_stop(callbacks.after, collective)
        yield Scheduled(after, each_batch, always=True, steps=profiled)
        # Callbacks are shown scores only at the end of an epoch.
        also = [self._epoch] if self._eval_interval % self._epoch else []
        yield Scheduled(callbacks.wrap_evaluation(evaluation), [self._eval_interval, *also])
        yield Scheduled(share_stop(callbacks.end_epoch, collective), [self._epoch])

    def _make_user_hooks(self) -> Iterator[Scheduled]:
        for own in self._build.hooks:
            if not own.is_callback:
                self.parts[own.key] = own.hook
                intervals = (
                    [own.every] if own.every else [*self._log_intervals, self._eval_interval]
                )
                hook = self._draws.entered()(own)
                yield Scheduled(share_stop(hook, self._build.backend.collective), intervals)

    def _make_stopping_hooks(self) -> Iterator[Scheduled]:
        build, objective = self._build, self._settings.objective.first
        engine, collective = build.trainer.engine, build.backend.collective
        section = objective.metric.partition("/")[0]
        interval = {"val": self._eval_interval, "train": self._log_intervals[-1]}.get(section, 1)
        is_by_epoch = engine.has_running_metrics and section == "train"
        self.selection = BestWeights(engine, objective, self._epoch if is_by_epoch else 1)
        observer, first_step = getattr(build.decay, "observe", None), engine.method.learner.ready_at
        limit = self._settings.train.patience
        patience = EarlyStopping(objective, interval, limit, observer, first_step)
        self.parts |= {"selection": self.selection, "patience": patience}
        # Scores are the same on every worker. A timing or a hook's own metric may not be.
        if collective.size > 1 and section != "val":
            yield Scheduled(share_chiefs_value(objective.metric, collective), always=True)
        yield Scheduled(patience, always=True)
        yield Scheduled(self.selection, always=True)

    def _end_callbacks(self, report: Report) -> None:
        """Weights that a callback puts in place at the end are the run's result, as under `fit`."""
        metric = self._settings.objective.first.metric

        def keep(step: int, *, is_scored: bool = False) -> None:
            is_known = is_scored and metric in report.metrics
            scores = report.metrics if is_known else self._build.evaluation.metrics("val")
            value = scores.get(metric, self.selection.value)
            self.selection.keep(step, value)
            if value is not None:
                report.metrics |= {f"best/{metric}": value, "best/step": step}

        if self.callbacks:
            self.callbacks.end(report, keep)

    def _make_diagnostic_hooks(
        self, wanted: DiagnosticsSettings, on_histograms: OnHistograms | None
    ) -> Iterator[Scheduled]:
        trainer = self._build.trainer
        if not trainer.engine.shows_gradients:
            wanted = wanted.model_copy(update={"loss_averages": False, "gradient_norms": False})
        if wanted.loss_averages:
            self.parts["loss_averages"] = averages = LossAverages(trainer, trainer.engine.terms)
            yield Scheduled(averages.collect, always=True)
            yield Scheduled(averages, self._log_intervals)
        if wanted.throughput:
            yield Scheduled(Throughput(trainer), self._log_intervals)
        if wanted.update_ratios or wanted.gradient_norms or wanted.histograms:
            length = self._settings.pinned.schedule_steps or self._build.length
            often = max(1, min(_MOST_STEPS_BETWEEN_INSPECTIONS, length // _FEWEST_INSPECTIONS))
            trainer.inspect_every = wanted.every or often
            keep = on_histograms if wanted.histograms else None
            tensors = Tensors(
                trainer, bool(wanted.update_ratios), bool(wanted.gradient_norms), keep
            )
            yield Scheduled(tensors, always=True)
