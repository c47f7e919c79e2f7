"""One start of a sweep, in a folder that is held."""

import itertools
from collections.abc import Callable, Iterable

from runner.core.signals import Signals
from runner.core.status import Stop
from runner.store.folder import SweepFolder
from runner.store.provenance import observe_origin, processor
from runner.sweep.display import SweepDisplay
from runner.sweep.launchers import Launcher
from runner.sweep.preflight import Survey
from runner.sweep.reuse import expected_sharing
from runner.sweep.scheduler import Scheduler
from runner.sweep.tidying import Tidier
from runner.sweep.trial_folders import TrialFolders
from runner.sweep.trial_table import Candidate, Ledger
from runner.utils.terminal import counted, say, say_rows

# For a search without a number of trials, in choosing whether XLA will pay.
_GUESSED_TRIALS = 100


def run_trials(
    folder: SweepFolder,
    survey: Survey,
    ledger: Ledger,
    launcher: Launcher,
    signals: Signals,
    *,
    retry_failed: bool,
) -> Stop | None:
    """Run all that the sweep still lacks. Returns what stopped it short, if anything did."""
    settings, shares = survey.settings, survey.shares
    pins, sharing = {}, 1
    if survey.plan.launcher.is_ours:
        pins = {"pinned.threads": shares.threads, "pinned.processor": processor()}
        sharing = expected_sharing(survey.plan, survey.trials or _GUESSED_TRIALS, shares.workers)
    folders = TrialFolders(folder, ledger, observe_origin(), pins, sharing)
    unfinished = [
        each for each in ledger.trials if folders.bring_up_to_date(each, retry_failed=retry_failed)
    ]
    candidates, on_settled = _proposer(survey, ledger)
    total = survey.trials_with(len(ledger.candidates))
    _say_header(survey, ledger, total)
    folder.begin(steps=total)
    pruner = None
    if settings.prune:
        from runner.sweep.pruning import Pruner

        pruner = Pruner(ledger, settings)
    with SweepDisplay(ledger, total) as display:
        tidier = Tidier(ledger, settings.keep_top)
        scheduler = Scheduler(
            settings, ledger, folders, launcher, pruner, on_settled, tidier, display, signals
        )
        return scheduler.run(unfinished, candidates)


def _proposer(
    survey: Survey, ledger: Ledger
) -> tuple[Iterable[Candidate], Callable[[Candidate], None]]:
    """The configs to try, those already begun first, and whom to tell when one has a result."""
    if survey.is_grid:
        for point in survey.points:
            ledger.candidate_at(point)
        return list(ledger.candidates.values()), lambda candidate: None
    from runner.sweep.search import Search

    search = Search(ledger, survey.settings)
    return itertools.chain(list(ledger.candidates.values()), search), search.tell


def _say_header(survey: Survey, ledger: Ledger, total: int | None) -> None:
    settings, shares = survey.config.settings, survey.shares
    done = sum(trial.is_settled for trial in ledger.trials)
    say(f"{settings.name}/{settings.id}", "bold")
    say_rows(
        sweep=f"{survey.settings.method} over {', '.join(survey.plan.axes) or 'nothing'}"
        + (f", pruned by {survey.settings.prune}" if survey.settings.prune else ""),
        trials=(f"{total:,}" if total else "as many as time allows")
        + (f", of which {done:,} are done" if done else ""),
        workers=f"{shares.workers}, with {counted(shares.threads, 'thread')} each"
        if survey.plan.launcher.is_ours
        else f"{survey.plan.launcher.name}, in batches of {shares.workers}",
    )
