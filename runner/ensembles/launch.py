"""Making a run whose model is the average of some of a sweep's trials.

Nothing is trained, so there is nothing to resume: the folder appears only once it is complete.
TensorFlow is imported late.
"""

import shlex
import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from runner.artifacts.formats import export_if_asked, require_exportable
from runner.config.config import Config
from runner.core.status import Status
from runner.errors import ConfigError
from runner.run.announcements import say_next
from runner.run.context import open_context, path_of
from runner.store.folder import ENSEMBLE, LOG, MODEL, Folder, SweepFolder, folder_at
from runner.store.home import Home, fresh_id
from runner.store.members import read_members
from runner.store.provenance import observe_provenance
from runner.store.scores import under
from runner.sweep.ranking import Leaderboard
from runner.sweep.trial_table import Trial, TrialTable, read_trial_table
from runner.usercode import user_code
from runner.utils.files import PARTIAL, explaining_the_disk
from runner.utils.importing import import_tensorflow
from runner.utils.terminal import format_count, number, readable_path, say, say_rows, warn

_UNSOUND = (Status.RUNNING, Status.FAILED, Status.DIVERGED)


def make_ensemble(
    sweep: SweepFolder,
    candidates: Sequence[Sequence[Folder]],
    config: Config,
    overrides: Sequence[str],
    rounds: int,
) -> Folder:
    """`config` is the winner's, as the new run is to have it. Its `id` may name an earlier one."""
    settings, source = config.settings, sweep.as_source_of("ensemble")
    config = config.with_values({"id": settings.id or fresh_id(), "choices.model": "ensemble"})
    path = path_of(config.settings)
    if (folder := folder_at(path)) and folder.provenance().source != source:
        raise ConfigError(f"{folder.ref} is not an ensemble of {sweep.ref}. Choose another id.")
    Home(Path(settings.home).absolute()).require_writable(settings.name)
    require_exportable(config)
    config.require_secrets()
    with open_context(settings, print_id=True) as context, user_code.importable(sweep.code):
        if folder:
            say("This ensemble has been made before. To choose its members anew, use another id.")
        else:
            _remove_abandoned(path.parent)
            import_tensorflow()
            from runner.ensembles.model import Ensemble

            ensemble = Ensemble.choose(
                candidates, _anchors(read_trial_table(sweep)), config, rounds
            )
            config = config.with_values({"pinned.members": len(ensemble.members)})
            provenance, populate = observe_provenance(source), partial(ensemble.write, sweep)
            with (
                explaining_the_disk(),
                Folder.create(path, config, overrides, provenance, populate) as folder,
            ):
                context.capture.move_to(folder.path / LOG)
        context.start_tracking(folder)
        _say_summary(folder, sweep)
    export_if_asked(folder, settings.train)
    return folder


def _remove_abandoned(experiment: Path) -> None:
    """The drafts of ensembles whose process was killed, which can be large."""
    for draft in map(Folder, experiment.glob(f"{PARTIAL}*")):
        if (draft.path / ENSEMBLE).exists() and not draft.is_held:
            shutil.rmtree(draft.path, ignore_errors=True)


def _say_summary(folder: Folder, sweep: SweepFolder) -> None:
    result, members = folder.result(), read_members(folder)

    def beside_winners(split: str) -> str:
        return ", ".join(
            f"{name.partition('/')[2]} {number(value)} "
            f"(winner {number(result.metrics.get(f'winner/{name}'))})"
            for name, value in under(split, result.metrics).items()
        )

    say(
        f"{result.name}/{result.id} averages {format_count(len(members), 'trial')} of {sweep.ref}",
        "bold green",
    )
    say_rows(trials=", ".join(f"{member.trial} ({member.weight:.0%})" for member in members))
    has_folds = len({member.config.tree["data"].get("fold") for member in members}) > 1
    how = "out of fold; " if has_folds else ""
    say_rows(val=f"{beside_winners('val')} ({how}optimistic, since it chose the trials)")
    say_rows(test=beside_winners("test") or "there is no test split")
    if (baseline := result.baseline) and (guessed := under("baseline/test", result.metrics)):
        scores = (f"{name.split('/', 2)[2]} {number(value)}" for name, value in guessed.items())
        say_rows(**{"": f"the baseline, {baseline.name}: {', '.join(scores)}"})
        if baseline.unbeaten:
            warn("the ensemble does not beat the baseline by more than chance on test.")
    say_rows(folder=readable_path(folder.path))
    ref = shlex.quote(result.id)
    say_next(folder, [f"predict {ref} INPUT", f"export {ref}"])


def find_candidates(sweep: SweepFolder, most: int) -> list[list[Folder]]:
    """The winner, the other anchors, and then the best of the rest.

    Each is one config under one seed, on every fold. The folds are in the same order in all of
    them, with that of the winner's best trial first.
    """
    if "script" in sweep.config().tree:
        raise ConfigError(
            f"{sweep.ref} is a script's sweep, and an ensemble is chosen on validation data that "
            "only the script has."
        )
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

    anchors = _anchors(table)

    def rank(trials: list[Trial]) -> tuple[bool, bool, float]:
        cost = statistics.fmean(table.objective.cost(trial.scores[0]) for trial in trials)
        return best not in trials, trials[0].folder not in anchors, cost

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


def _anchors(table: TrialTable) -> set[Folder]:
    """The trials that an ensemble stays near: the winner's and the user's config, by any seed."""
    configs = (Leaderboard(table).leader, table.baseline)
    return {trial.folder for trial in table.trials if trial.candidate in configs}


def _has_weights(trial: Trial) -> bool:
    """A pruned or paused trial has its best weights so far, unless `sweep.keep_top` took them."""
    return (trial.folder.path / MODEL).is_file() or trial.folder.checkpoints.has_one
