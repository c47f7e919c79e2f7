"""The trials of a sweep that an ensemble may choose from."""

import statistics
from collections import defaultdict
from typing import Any

from runner.core.status import Status
from runner.errors import ConfigError
from runner.store.folder import MODEL, Folder, SweepFolder
from runner.sweep.ranking import Leaderboard
from runner.sweep.trial_table import Trial, read_trial_table
from runner.utils.terminal import warn

_UNSOUND = (Status.RUNNING, Status.FAILED, Status.DIVERGED)


def candidates(sweep: SweepFolder, most: int) -> list[list[Folder]]:
    """The winner, and then the best of the rest. Each is one config under one seed, on every fold.

    The folds are in the same order in all of them, with that of the winner's best trial first.
    """
    if sweep.result().status is Status.RUNNING:
        raise ConfigError(f"The sweep {sweep.ref} is still running. Wait for it, or stop it.")
    board = Leaderboard(table := read_trial_table(sweep))
    if board.leader is None:
        raise ConfigError(f"The sweep {sweep.ref} has no finished trial. Resume it.")
    best = board.best_trial(board.leader)
    folds = list(dict.fromkeys([best.repeat.fold, *(each.fold for each in table.plan.repeats)]))
    groups: dict[tuple[Any, ...], dict[Any, Trial]] = defaultdict(dict)
    scored = [
        one for one in table.trials if one.status not in _UNSOUND and one.scores[0] is not None
    ]
    kept = list(filter(_has_weights, scored))
    for trial in kept:
        groups[trial.candidate, trial.repeat.seed][trial.repeat.fold] = trial
    whole = [
        [group[fold] for fold in folds] for group in groups.values() if group.keys() >= set(folds)
    ]

    def rank(trials: list[Trial]) -> tuple[bool, float]:
        return best not in trials, statistics.fmean(
            table.objective.cost(t.scores[0]) for t in trials
        )

    whole.sort(key=rank)
    if not whole or best not in whole[0]:
        raise ConfigError(
            f"The winner of {sweep.ref} lacks its weights, or has not run on every fold. Resume "
            "the sweep."
        )
    if len(kept) < len(scored) and len(whole) < most:
        warn(
            f"the ensemble cannot use {len(scored) - len(kept)} of the {len(scored)} trials, for "
            "lack of weights. sweep.keep_top deletes those of the worst trials, and a sweep from "
            "MLflow comes with few. To have them all, rerun it with sweep.keep_top=null."
        )
    return [[trial.folder for trial in trials] for trials in whole[:most]]


def _has_weights(trial: Trial) -> bool:
    """A pruned or paused trial has its best weights so far, unless `sweep.keep_top` took them."""
    return (trial.folder.path / MODEL).is_file() or trial.folder.checkpoints.has_one
