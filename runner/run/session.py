"""One start of a run: restore the checkpoint, arrange the hooks, train, and finish."""

import hashlib
from collections.abc import Sequence

from runner.config.settings import Pinned
from runner.errors import ConfigError
from runner.files import replacing, to_json, write_text
from runner.hooks.evaluation import Selection
from runner.hooks.hook import Hook
from runner.hooks.pausing import pause
from runner.hooks.progress import ProgressDisplay
from runner.hooks.recording import Checkpointer, Recorder, ending_in
from runner.hooks.resources import Resources
from runner.hooks.summary import Summary
from runner.record.checkpoints import Note
from runner.record.folder import MODEL, SIGNATURE, Folder
from runner.record.journal import Journal
from runner.record.result import Result
from runner.run.build import Build
from runner.signals import Signals
from runner.state import Parts
from runner.status import Status, Stop
from runner.terminal import say, warn
from runner.training.loop import Scheduled, train
from runner.training.variables import values_of


class Session:
    def __init__(self, folder: Folder, build: Build) -> None:
        """Take up a held folder where its newest sound checkpoint left off."""
        self._folder, self._build, self._settings = folder, build, build.config.settings
        self._trainer = trainer = build.trainer
        self._summary = Summary(trainer, build.task.terms)
        self._selection = Selection(
            trainer.engine,
            self._settings.objective.first,
            self._settings.train.patience,
            observer=getattr(build.decay, "observe", None),
        )
        self._state = Parts(
            {
                "trainer": trainer,
                "decay": build.decay,
                "summary": self._summary,
                "selection": self._selection,
            }
        )
        self._notes: list[Note] = []
        self._ending: Stop | None = None
        self._restore()
        self._journal = Journal(folder.journal, trainer.step)
        self._recorder = Recorder(folder, self._journal, self._selection)

    def _restore(self) -> None:
        checkpoint = self._folder.checkpoints.recover()
        if checkpoint is None:
            return
        self._state.set_state(checkpoint.state)
        self._selection.weights, self._notes = checkpoint.best_weights, checkpoint.notes
        ending, step, length = ending_in(checkpoint), self._trainer.step, self._build.length
        was_extended = ending and ending.status is Status.FINISHED and step != length
        was_undone = ending and ending.status is Status.DIVERGED  # The bad step is tried again.
        self._ending = None if was_extended or was_undone else ending
        if self._ending is None and step >= length:
            raise ConfigError(
                f"The run is already at step {step}, so it cannot end at step {length}. "
                f"Give a length beyond that, such as train.steps={2 * step}."
            )

    def run(self, signals: Signals, *watchers: Hook) -> Result:
        """`watchers` are called after each graph call, once what it measured is in the journal."""
        if self._trainer.step:
            self._disclose_changes()
        self._folder.write_config(self._build.config)
        self._folder.update(
            status=Status.RUNNING,
            reason="",
            exit_code=0,
            steps=self._build.length,
            weights_sha256=None,
            **self._recorder.standing(self._trainer.step),
        )
        stop = self._ending or self._train(signals, watchers)
        return self._finish(stop)

    def _disclose_changes(self) -> None:
        before = Pinned.model_validate(self._folder.config().tree.get("pinned", {}))
        now, length = self._settings.pinned, self._build.length
        if now.schedule_steps != length and self._settings.choices["decay"] != "constant":
            say(f"The run keeps its first schedule, laid out for {now.schedule_steps:,} steps.")
        pairs = ((name, old, getattr(now, name)) for name, old in before)
        if changed := [f"{name} was {old} and is {new}" for name, old, new in pairs if old != new]:
            warn(f"this resume will not match an unbroken run bit for bit: {'; '.join(changed)}.")
            self._folder.update(exact=False)

    def _train(self, signals: Signals, watchers: Sequence[Hook]) -> Stop:
        settings, build = self._settings, self._build
        logging = [settings.train.log_every]
        evaluating = [settings.train.eval_every or build.steps_per_epoch]
        checkpointer = Checkpointer(
            self._folder.checkpoints,
            settings.checkpoint,
            self._state,
            self._selection,
            self._journal,
            self._notes,
        )
        pausing = pause(signals, settings.train.stop_at, settings.train.max_minutes)
        shown = ["train/loss", settings.objective.first.metric]
        with ProgressDisplay(self._trainer.step, build.length, shown) as progress:
            measuring = [
                Scheduled(self._summary.collect, always=True),
                Scheduled(self._summary, logging),
                Scheduled(Resources(), logging),
                Scheduled(build.evaluation, evaluating),
                Scheduled(self._selection, [*logging, *evaluating]),
            ]
            recording = [
                Scheduled(self._recorder, always=True),
                Scheduled(progress, always=True),
                *(Scheduled(watcher, always=True) for watcher in watchers),
                Scheduled(pausing, _optional(settings.train.stop_at), always=True),
                Scheduled(checkpointer, _optional(settings.checkpoint.every), always=True),
            ]
            return train(self._trainer, build.length, measuring, recording)

    def _finish(self, stop: Stop) -> Result:
        """Safe to repeat, and the status is written last, so a kill in here loses nothing."""
        step, model = self._trainer.step, self._trainer.engine.model
        digest = hashlib.sha256()
        for values in values_of(model.weights):
            digest.update(values.tobytes())
        if stop.status.is_final:
            self._journal.end_at(step)
            if self._selection.weights:
                self._trainer.engine.set_evaluated(self._selection.weights)
                self._save_model()
            # In a sweep, only the winner may see the test split.
            may_test = self._folder.sweep is None or self._folder.is_requested("test")
            if stop.status.is_success and may_test:
                self._journal.append(step, self._build.evaluation.score("test"))
            self._journal.commit()
        return self._folder.end(
            stop,
            weights_sha256=digest.hexdigest(),
            **self._recorder.standing(step),
        )

    def _save_model(self) -> None:
        model, spec = self._trainer.engine.model, self._trainer.source.spec
        signature = {
            "inputs": {"dtype": spec.input_dtype, "shape": spec.input_shape},
            "outputs": {"dtype": "float32", "shape": self._build.task.output_shape},
            "classes": spec.classes,
        }
        write_text(self._folder.path / SIGNATURE, to_json(signature))
        with replacing(self._folder.path / MODEL) as scratch:
            model.save(scratch)


def _optional(interval: int | None) -> list[int]:
    return [interval] if interval else []
