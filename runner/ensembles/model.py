"""Choosing an ensemble's members, and writing its model and its scores into a folder."""

import shutil
from collections.abc import Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from runner.artifacts import adapted
from runner.artifacts.averaging import Part, build_average, joint_signature
from runner.artifacts.loading import Trained, load
from runner.artifacts.predictions import Predictions
from runner.artifacts.references import InRun
from runner.artifacts.saving import measures, weights_digest, write_folder
from runner.artifacts.scoring import Evaluator
from runner.artifacts.signature import spec_of
from runner.artifacts.tuning import Tuned
from runner.config.config import Config
from runner.config.objective import Objective
from runner.core.status import Status, Stop
from runner.ensembles.selection import Selection, evaluator_without_penalties, mean_of, mean_scores
from runner.errors import ConfigError, TrialrunError
from runner.keras_fit.compiled import Compiled
from runner.nn.keras_internals import overrides
from runner.serving.signature import Signature
from runner.store import migrate
from runner.store.folder import MODEL, SIGNATURE, Folder, SweepFolder
from runner.store.journal import Journal
from runner.store.members import Member, write_members
from runner.store.scores import Scores, under
from runner.tasks.thresholds import deciding_at, threshold_of
from runner.training.baselines import is_beaten
from runner.utils.files import write_text
from runner.utils.terminal import format_count, say, warn

_BY_LOSS = Objective("val/loss", "min")


@dataclass(frozen=True)
class Ensemble:
    members: list[Member]
    winner: Sequence[Folder]
    """Its trial on each fold."""
    signature: Signature
    objective: Objective
    metrics: dict[str, float]
    """Its validation scores and the winner's, and those of any threshold."""

    @classmethod
    def choose(
        cls,
        candidates: Sequence[Sequence[Folder]],
        anchors: Set[Folder],
        config: Config,
        rounds: int,
    ) -> Self:
        selection = _predict_candidates(candidates)
        objective = config.settings.objective.first
        if objective.metric.removeprefix("val/") not in mean_scores(selection.predictions({0: 1})):
            say(f"{objective.metric} is no score of predictions, so val/loss chooses the trials.")
            objective = _BY_LOSS
        weights = selection.weights(objective, rounds, anchors)
        members = [
            _member(trial, selection.signatures[trial], weight / len(candidates[0]))
            for index, weight in weights.items()
            for trial in selection.candidates[index]
        ]
        if len(weights) == 1 and len(selection.candidates) > 1:
            say("The other trials are clearly behind the winner, and add nothing beyond chance.")
        signature = joint_signature(list(map(_signature_of, members)))
        if len(candidates[0]) > 1:
            signature = replace(signature, settings=signature.settings | {"has_all_folds": True})
        scores, tuned = _validate(selection.predictions(weights), signature)
        winners, _ = _validate(selection.predictions({0: 1}), signature)
        metrics = scores | {f"winner/{name}": value for name, value in winners.items()}
        if tuned:
            say(f"Threshold: {tuned}.")
            signature, metrics = tuned.signature, metrics | tuned.metrics
        return cls(members, candidates[0], signature, objective, metrics)

    def write(self, sweep: SweepFolder, folder: Folder) -> None:
        write_members(folder, self.members)
        winner = self.winner[0]
        if (codes := winner.split_codes()) is not None:
            folder.write_split_codes(codes)
        if sweep.code.is_dir():
            shutil.copytree(sweep.code, folder.code)
        model = build_average([_part(sweep, member) for member in self.members], self.signature)
        adapted.make_portable(model)
        write_text(folder.path / SIGNATURE, self.signature.to_json())
        write_folder(model, self.signature, folder.path)
        trained = Trained.of_keras(self.signature, model, InRun(folder))
        evaluator = Evaluator.of(trained)
        metrics: Scores = {**self.metrics}
        metrics |= measures(model, spec_of(self.signature), (folder.path / MODEL).stat().st_size)
        if evaluator.source.size("test"):
            metrics |= _prefix("test", evaluator.score(trained, "test"))
            metrics |= _prefix("winner/test", _test_winner(self.winner))
        if verdict := winner.result().baseline:
            metrics |= under("baseline/test", winner.result().metrics)
        value = metrics[self.objective.metric]
        metrics |= {f"best/{self.objective.metric}": value, "best/step": 0}
        found = {name: score for name, score in metrics.items() if score is not None}
        if verdict:
            is_unbeaten = is_beaten(found, "test", evaluator.source.size("test")) is False
            verdict = verdict.model_copy(update={"unbeaten": ["test"] if is_unbeaten else []})
        journal = Journal(folder.journal, 0)
        journal.append(0, found)
        journal.commit()
        folder.end(
            Stop(f"averaged {format_count(len(self.members), 'trial')}", Status.FINISHED),
            steps=0,
            objective=self.objective,
            metrics=found,
            best={"step": 0, "value": value},
            baseline=verdict,
            weights_sha256=weights_digest(model),
        )


def _predict_candidates(candidates: Sequence[Sequence[Folder]]) -> Selection:
    winner, *others = candidates
    each = f", each on {len(winner)} folds" if len(winner) > 1 else ""
    say(
        f"Predicting the validation examples with "
        f"{format_count(len(candidates), 'candidate')}{each}…"
    )
    selection = Selection(winner)
    task = selection.evaluator.task
    for method in ("compute_loss", "compute_metrics", "test_step"):
        if isinstance(task, Compiled) and overrides(task.model, method):
            raise ConfigError(
                f"This model scores itself, in its own {method}, which an average of models does "
                "not have. Give compile a loss instead."
            )
    problems = []
    for candidate in others:
        try:
            selection.add(candidate)
        except TrialrunError as error:
            problems.append(str(error))
    if problems:
        warn(f"{len(problems)} of the candidates are left out. {problems[0]}")
    return selection


def _member(trial: Folder, signature: Signature, weight: float) -> Member:
    config = trial.config()
    # A resume may have told the config where the data has moved.
    signature = replace(signature, settings=signature.settings | {"data": config.tree["data"]})
    return Member(int(trial.path.name), weight, config, signature.to_json())


def _signature_of(member: Member) -> Signature:
    return migrate.signature(member.signature, f"trial {member.trial}")


def _part(sweep: SweepFolder, member: Member) -> Part:
    trained = load(InRun(sweep.trial(member.trial)))
    model = trained.stored_model or trained.rebuilt
    return Part(f"trial_{member.trial}", model, _signature_of(member), member.weight)


def _validate(
    folds: Sequence[Predictions], signature: Signature
) -> tuple[dict[str, float], Tuned | None]:
    """The scores of these predictions, under a threshold that is tuned on all of them together."""
    tuned, threshold = None, threshold_of(folds[0].evaluation.task)
    with ExitStack() as stack:
        if threshold and threshold.metric:
            chunks = (chunk for fold in folds for chunk in fold.chunks())
            pairs = ((chunk["targets"], chunk["outputs"]) for chunk in chunks)
            tuned = Tuned.of(threshold, signature, pairs)
            for fold in folds:
                stack.enter_context(deciding_at(fold.evaluation.task, tuned.threshold.value))
        return {f"val/{name}": value for name, value in mean_scores(folds).items()}, tuned


def _test_winner(trials: Sequence[Folder]) -> dict[str, float]:
    """The mean over the very trials that gave the winner's validation scores."""
    loaded = (load(InRun(trial)) for trial in trials)
    return mean_of([evaluator_without_penalties(one).score(one, "test") for one in loaded])


def _prefix(section: str, scores: Scores | dict[str, float]) -> Scores:
    return {f"{section}/{name}": value for name, value in scores.items()}
