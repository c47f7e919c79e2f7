"""One start of a run: restore the checkpoint, arrange the hooks, train, and finish."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from runner.artifacts.loading import load
from runner.artifacts.references import InRun
from runner.artifacts.saving import weights_digest
from runner.config.config import Config
from runner.config.settings import Pinned
from runner.core.hook import Hook
from runner.core.signals import Signals
from runner.core.source import source_extras
from runner.core.state import Stateful
from runner.core.status import Status, Stop
from runner.core.task import task_extras
from runner.errors import ConfigError
from runner.hooks.debugging import catch_numerics, profiling
from runner.hooks.progress import ProgressDisplay
from runner.hooks.recording import Checkpointer, Recorder, read_final_stop, write_samples
from runner.hooks.stopping import pause, share_stop
from runner.hooks.summary import train_metric_names
from runner.hooks.tensorboard import TensorBoard
from runner.keras_fit.callback_files import move_outputs, output_paths
from runner.run.announcements import score_rows
from runner.run.build import Build
from runner.run.default_hooks import DefaultHooks
from runner.run.exactness import changed_pins, raw_random_ops
from runner.run.finishing import (
    compare_with_baseline,
    draw_plots,
    keep_adapted,
    save_model,
    tune_threshold,
)
from runner.run.hardware import translate_kernel_errors
from runner.run.header import say_header
from runner.run.memory import translate_memory_errors
from runner.run.multi_worker import translate_worker_errors
from runner.run.split_noise import measure_split_noise
from runner.store import inputs
from runner.store.archive import encode
from runner.store.checkpoints import Checkpoint, Note
from runner.store.folder import CALLBACK_FILES, HOOK_FILES, SAMPLES, SIGNATURE, Folder
from runner.store.histograms import Stored
from runner.store.journal import Journal
from runner.store.provenance import observe_provenance
from runner.store.result import Result
from runner.tracking.own_logging import OwnLogging
from runner.training.loop import Scheduled, train
from runner.usercode import user_code
from runner.utils.files import write_text
from runner.utils.terminal import say, say_rows, warn


class Session:
    def __init__(self, folder: Folder, build: Build) -> None:
        """Continue a locked folder from its newest valid checkpoint."""
        build = _with_hooks_in(folder, build)
        self._folder, self._build, self._settings = folder, build, build.config.settings
        self._trainer, self._collective = build.trainer, build.backend.collective
        self._diagnostics = self._settings.diagnostics.resolve_auto(
            in_sweep=folder.sweep is not None
        )
        self._default_hooks = DefaultHooks(
            build, self._diagnostics, self._keep_histograms, folder=folder, may_write=True
        )
        self._callbacks = self._default_hooks.callbacks
        self._selection = self._default_hooks.selection
        self._state: Stateful = self._default_hooks.state
        self._notes: list[Note] = []
        self._final_stop: Stop | None = None
        self._board: TensorBoard | None = None
        self.inexact_because: list[str] = []
        self._journal = self._recover()
        self._recorder = Recorder(folder, self._journal, self._selection)

    def _recover(self) -> Journal:
        if checkpoint := self._folder.checkpoints.recover():
            self._restore(checkpoint)
        return Journal(self._folder.journal, self._build.step)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._state.set_state(checkpoint.state)
        if self._callbacks:
            self.inexact_because += self._callbacks.inexact_because
        self._selection.weights, self._notes = checkpoint.best_weights, checkpoint.notes
        ending, step, length = read_final_stop(checkpoint), self._trainer.step, self._build.length
        if self._selection.step is not None and not checkpoint.best_weights:
            self.inexact_because.append(
                f"the best weights, of step {self._selection.step}, are lost"
            )
            self._selection.keep(self._build.step, None)
        was_extended = ending and ending.status is Status.FINISHED and step != length
        was_undone = ending and ending.status is Status.DIVERGED  # The bad step is tried again.
        self._final_stop = None if was_extended or was_undone else ending
        if self._final_stop is None and step >= length:
            raise ConfigError(
                f"The run is already at step {step}, so it cannot end at step {length}. "
                f"Give a length beyond that, such as train.steps={2 * step}."
            )

    def run(self, signals: Signals, *watchers: Hook, stop: Stop | None = None) -> Result:
        """`watchers` are called after each execution, once what it measured is in the journal.

        With `stop`, the run ends where its checkpoint stands.
        """
        self._final_stop = self._final_stop or stop
        self._warn_if_inexact(self._folder.config())
        if self._callbacks:
            self._callbacks.check(self._score_names())
        self._begin()
        # Only now, or a kill in between would leave a longer run that says it has finished.
        self._folder.write_config(self._build.config)
        if (codes := source_extras(self._trainer.source).split_codes) is not None:
            self._folder.write_split_codes(codes)
        if not self._trainer.step:
            keep_adapted(self._folder, self._build)
        with self._running(), self._with_own_logging():
            if self._collective.size > 1:
                state = self._state.get_state()
                self._collective.broadcast(encode(state | {"is_over": bool(self._final_stop)}))
            result = self._finish(self._final_stop or self._train_in_view(signals, watchers))
        with suppress(tf.errors.OpError):  # All is saved, so a worker lost now costs nothing.
            self._collective.barrier()
        return result

    def _begin(self) -> None:
        build, progress = self._build, self._recorder.progress(self._build.step)
        length = build.first_step + build.length
        self._folder.begin(steps=length, weights_sha256=None, baseline=None, **progress)
        write_text(self._folder.path / SIGNATURE, build.signature.to_json())
        if build.start.metrics and not self._trainer.step:
            self._journal.append(build.step, build.start.metrics)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._recorder.even_on_failure(lambda: self._build.step))
            # Here as well as around the build, so that the folder records these reasons.
            stack.enter_context(translate_worker_errors(self._build.config))
            stack.enter_context(translate_kernel_errors())
            stack.enter_context(translate_memory_errors(self._settings, is_training=True))
            if self._callbacks:
                stack.callback(self._callbacks.close)
            if self._diagnostics.tensorboard:
                board = TensorBoard(self._folder, self._trainer, self._build.step)
                self._board = stack.enter_context(board)
            yield

    @contextmanager
    def _with_own_logging(self) -> Iterator[None]:
        if not user_code.is_named_in(self._build.config.tree):
            yield
            return
        own = OwnLogging(self._folder, self._journal, lambda: self._build.step)
        with own.entered(), own.in_stage(self.metric_names):
            yield

    @property
    def metric_names(self) -> list[str]:
        scores = (f"val/{name}" for name in self._score_names())
        return [*train_metric_names(self._trainer.engine), *scores]

    def _train_in_view(self, signals: Signals, watchers: Sequence[Hook]) -> Stop:
        settings, build = self._settings, self._build
        names = train_metric_names(self._trainer.engine)
        losses = [name for name in names if name.endswith("loss")]
        shown = ["train/loss"] if "train/loss" in losses else losses[:2]
        shown.append(settings.objective.first.metric)
        pausing = pause(signals, settings.train.stop_at, settings.train.max_minutes)
        has_bar = not settings.debugs("eager")
        with ProgressDisplay(build.step, build.length, shown, bar=has_bar) as bar:
            return self._train(pausing, bar, *watchers)

    def _score_names(self) -> Sequence[str]:
        build = self._build
        if not build.trainer.source.size("val"):
            return []
        terms = build.task.terms if len(build.task.terms) > 1 else []
        return [*build.evaluation.scorer.names, *terms]

    def _warn_if_inexact(self, stored: Config) -> None:
        """Warn of anything that makes this start differ from an unbroken run."""
        settings, pinned = self._settings, self._settings.pinned
        has_users_code = user_code.is_named_in(self._build.config.tree)
        traced = self._trainer.trace() if has_users_code and not settings.debugs("eager") else None
        if traced and (ops := raw_random_ops(traced)):
            warn(
                f"the model draws from tf.random ({', '.join(ops)}), so no resume can be exact. "
                "Use keras.random."
            )
            self.inexact_because.append("tf.random starts afresh")
        of_the_data = list(source_extras(self._trainer.source).inexact)
        self.inexact_because += of_the_data
        if not self._trainer.step:
            if of_the_data:
                warn(f"no resume of this run can be exact: {'; '.join(of_the_data)}.")
            return
        if pinned.schedule_steps != self._build.length and settings.choices["decay"] != "constant":
            hyperparams = self._trainer.hyperparams
            say(
                f"The run's schedule was laid out for {pinned.schedule_steps:,} steps. It goes on "
                f"at a rate of {hyperparams.lr * hyperparams.schedule(self._trainer.step):.3g}."
            )
        if not pinned.deterministic:
            self.inexact_because.append("backend.deterministic is off")
        is_cut = self._build.step - self._journal.reach >= stored.value("train.log_every")
        if is_cut or self._journal.damaged_lines:
            warn(f"{self._folder.journal} is damaged, so its curves may have a gap.")
        before = Pinned.model_validate(stored.tree.get("pinned", {}))
        if reasons := [*self.inexact_because, *changed_pins(before, pinned)]:
            warn(f"this resume will not match an unbroken run bit for bit: {'; '.join(reasons)}.")
            self._folder.update(exact=False)

    def _train(self, pausing: Hook, *watchers: Hook) -> Stop:
        settings, trainer, length = self._settings, self._trainer, self._build.length
        stop_at, every = settings.train.stop_at, settings.checkpoint.every
        checkpointer = Checkpointer(
            self._folder.checkpoints,
            settings.checkpoint,
            self._state,
            self._selection,
            self._journal,
            self._notes,
        )
        following: list[Hook] = [self._recorder, *filter(None, [self._board]), *watchers]
        marks = [stop_at - self._build.first_step] if stop_at else []
        with profiling(self._diagnostics.profile, trainer.step, self._folder) as profiler:
            hooks = self._default_hooks.make_hooks(
                *profiler,
                *self._sample_hooks(),
                *(Scheduled(hook, always=True) for hook in following),
                Scheduled(share_stop(pausing, self._collective), always=True, steps=marks),
                Scheduled(checkpointer, [every] if every else [], always=True),
            )
            loop = catch_numerics(train) if settings.debugs("numerics") else train
            return loop(trainer, length, hooks)

    def _sample_hooks(self) -> Iterator[Scheduled]:
        engine, build = self._trainer.engine, self._build
        sample = task_extras(build.task).sampler(
            engine.model, engine.eval_weights, self._trainer.source
        )
        if sample:
            every = self._settings.train.eval_every or build.steps_per_epoch
            yield Scheduled(write_samples(sample, self._folder.path / SAMPLES), [every])

    def _keep_histograms(self, step: int, histograms: Stored) -> None:
        self._folder.histograms.write(step, histograms)
        if self._board:
            self._board.add_histograms(step, histograms)

    def _finish(self, stop: Stop) -> Result:
        """Safe to repeat, and the status is written last, so a kill in here loses nothing."""
        with ExitStack() as stack:
            return self._finish_within(stack, stop)

    def _finish_within(self, stack: ExitStack, stop: Stop) -> Result:
        folder, build, step = self._folder, self._build, self._build.step
        digest, verdict = weights_digest(self._trainer.engine.model), None
        if stop.status.is_final:
            self._journal.end_at(step)
            if self._selection.weights:
                self._trainer.engine.set_eval_weights(self._selection.weights)
                build, tuned = stack.enter_context(tune_threshold(folder, build))
                self._journal.append(step, save_model(folder, build) | tuned)
            elif stop.status.is_success:
                warn("the run ended before its learner reached its target, so it has no model.")
            # In a sweep, only the winner may see the test split.
            may_test = folder.sweep is None or folder.is_requested("test")
            if stop.status.is_success and self._selection.weights:
                scores = build.chief_evaluation().metrics("test") if may_test else {}
                guessed, verdict = compare_with_baseline(
                    folder, build, self._selection.step, scores
                )
                scores |= guessed
                self._journal.append(step, scores)
                if self._board:
                    self._board.add_scalars(step, scores)
                if (place := folder.provenance().place) and place.is_confirmation:
                    metric = folder.result().objective.metric
                    folder.update(split_noise=measure_split_noise(build.chief_evaluation(), metric))
            self._journal.commit()
        if stop.status is not Status.INTERRUPTED:  # A signal should not wait for plots.
            pngs = draw_plots(folder, build, self._diagnostics, stop)
            if self._board:
                self._board.add_images(step, pngs)
        progress = self._recorder.progress(step)
        return folder.end(stop, weights_sha256=digest, baseline=verdict, **progress)


def _with_hooks_in(folder: Folder, build: Build) -> Build:
    """Settle where the user's hooks write their files."""
    root = folder.path.absolute()
    for own in build.hooks:
        inputs.add_outputs(folder, output_paths(own.hook).values())
        if folder.sweep:
            move_outputs(own.hook, root / CALLBACK_FILES)
    return replace(build, hooks=[replace(own, folder=root / HOOK_FILES) for own in build.hooks])


def try_quickly(built: Build) -> Result:
    """`debug=quick`: every stage of a run, once, in a folder that is then thrown away."""
    say_header(built)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Signals() as signals,
        Folder.create(Path(scratch, "quick"), built.config, [], observe_provenance()) as folder,
    ):
        result = Session(folder, built).run(signals)
        if not result.status.is_success:
            say(f"{result.status.capitalize()}: {result.reason}. Nothing was recorded.", "bold red")
            return result
        Session(folder, built)  # This loads the checkpoint.
        load(InRun(folder))
    say("Training, evaluating, saving and loading all work. Nothing was recorded.", "bold green")
    say_rows(**score_rows(result))
    return result
