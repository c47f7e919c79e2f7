"""Starting, resuming and repeating a sweep."""

import importlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from runner.artifacts.formats import export_if_asked
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.given import require_same_given, used_in
from runner.config.overrides import Override, key_of, merged_words, parse_overrides
from runner.config.resuming import LENGTHS, changed_keys, stale_under_new_defaults
from runner.config.tree import assign, is_under
from runner.core.signals import Signals
from runner.errors import ConfigError, DataError
from runner.run.announcements import say_edited
from runner.run.context import RunContext, open_context, path_of
from runner.run.staleness import keep_inputs, require_same_inputs, stale_error
from runner.run.takeover import Fetched, Takeover, adopt_pins, open_takeover
from runner.store import kept_code
from runner.store.folder import PLAN, Folder, SweepFolder, folder_at
from runner.store.home import Home, fresh_id
from runner.store.naming import experiment_name
from runner.store.provenance import observe_provenance
from runner.sweep.baseline import with_baseline
from runner.sweep.budget import Budget
from runner.sweep.confirmation import count_seeds, require_room
from runner.sweep.display import describe_limits
from runner.sweep.folds import without_added_folds
from runner.sweep.plan import SweepPlan, data_key
from runner.sweep.preflight import Preflight
from runner.sweep.prior import with_prior
from runner.sweep.results import close, say_closing
from runner.sweep.scheduler import run_trials
from runner.sweep.space import FOLD, SEED, Point, words_for
from runner.sweep.trial_folders import require_not_shortened
from runner.sweep.trial_table import TrialTable, read_plan, write_plan
from runner.usercode import user_code
from runner.utils.terminal import print_result, say, warn
from runner.workers.launchers import Launcher
from runner.workers.pool import Pool


def start(composer: Composer, words: Sequence[str], *, print_id: bool = True) -> SweepFolder | None:
    """Run a new sweep, or continue the one that its `id` names. A dry run has no folder."""
    preflight = Preflight.of(SweepPlan.compose(composer, parse_overrides(words, sweeping=True)))
    preflight = _add_name(preflight, words)
    if preflight.config.settings.id and (folder := folder_at(path_of(preflight.config.settings))):
        if not isinstance(folder, SweepFolder):
            raise ConfigError(f"{folder.ref} is a single run. Choose another id for the sweep.")
        is_current = user_code.is_bypassed(folder.code)
        return resume(
            folder, composer, words, current_code=is_current, print_id=print_id, is_repeat=True
        )
    return _start(preflight, words, code=None, print_id=print_id)


def rerun(
    original: SweepFolder, composer: Composer, words: Sequence[str], *, current_code: bool
) -> SweepFolder | None:
    earlier = read_plan(original).fix({"id": None, "home": str(Home.of(original).path)})
    if stale_under_new_defaults(earlier.bases[0]):
        bases = [assign(base, "pinned", {}) for base in earlier.bases]
        earlier = replace(earlier, bases=bases, data_digests={}, data_pins={})
    if any(is_under(key_of(word), "data") for word in words):
        earlier = without_added_folds(earlier)
    axes = {key: axis for key, axis in earlier.axes.items() if key not in earlier.around}
    has_baseline = earlier.has_baseline or not earlier.group_axes
    earlier = replace(
        earlier, axes=axes, supplied={}, has_baseline=has_baseline, earlier_confirmations=0
    )
    plan = earlier.amend(composer, parse_overrides(words, sweeping=True))
    if {"sweep.budget", "sweep.confirm", "sweep.around"} & set(map(key_of, words)):
        plan = plan.with_limits()
    if plan.axes != earlier.axes:
        plan = replace(plan, earlier_points=[], earlier_seeds=[])
    inherited = [word for word in original.result().overrides if key_of(word) != "id"]
    code = None if current_code else original.code
    words = merged_words(inherited, words)
    return _start(_add_name(Preflight.of(plan), words), words, code=code, print_id=True)


def _add_name(preflight: Preflight, words: Sequence[str]) -> Preflight:
    name = experiment_name(preflight.config, words)
    return replace(preflight, plan=preflight.plan.fix({"name": name}))


def _start(
    preflight: Preflight, words: Sequence[str], *, code: Path | None, print_id: bool
) -> SweepFolder | None:
    is_named = bool(preflight.config.settings.id)
    identity = preflight.config.with_values({"id": preflight.config.settings.id or fresh_id()})
    preflight = replace(preflight, plan=preflight.plan.fix_identity(identity))
    require_room(preflight.plan, preflight.settings)
    if preflight.settings.dry_run:
        _dry_run(preflight, code, None)
        return None
    Home(Path(identity.settings.home).absolute()).require_writable(identity.settings.name)
    path, started = path_of(preflight.config.settings), time.monotonic()
    with (
        open_context(preflight.config.settings, print_id=print_id) as context,
        open_takeover(context.mirror, path, is_named=is_named) as takeover,
        _open_launchers(preflight, path, started) as (pool, launcher),
    ):
        preflight, configs = _check(_complete(preflight, pool, code), pool, launcher, code)
        with user_code.importable(code):
            fetched = takeover and fetch_sweep(takeover, preflight, configs)

        def fill(draft: SweepFolder) -> None:
            if fetched:
                fetched.move_into(draft)
                draft.update(overrides=words)
            write_plan(draft, preflight.plan)
            with user_code.importable(code):
                keep_inputs(draft, configs)

        with (
            Signals() as signals,
            SweepFolder.create(path, preflight.config, words, observe_provenance(), fill) as folder,
        ):
            _run(folder, preflight, context, launcher, signals, started)
    return folder


def _complete(preflight: Preflight, pool: Pool, code: Path | None) -> Preflight:
    """A new sweep with its whole space, and with what an earlier one has found there."""
    preflight = with_baseline(preflight, pool, code)
    return replace(preflight, plan=with_prior(preflight.plan, preflight.config.settings))


def resume(
    folder: SweepFolder,
    composer: Composer,
    words: Sequence[str],
    *,
    retry_failed: bool = False,
    current_code: bool = False,
    print_id: bool = True,
    is_repeat: bool = False,
) -> SweepFolder | None:
    """Continue a sweep, with more or longer trials if `words` ask for them.

    `is_repeat` is for the sweep's own command, which names the code and data as they are now.
    """
    earlier, numbers = read_plan(folder), folder.trial_numbers()
    overrides = parse_overrides(words, sweeping=True)
    preflight = amend_for_resume(earlier, composer, overrides, map(folder.trial, numbers))
    if numbers:
        used = used_in(folder.trial(numbers[0]).config().tree)
        require_same_given(folder.config().tree, preflight.config.tree, used)
    if not preflight.settings.dry_run:
        for stored in (folder, *map(folder.trial, numbers)):
            stored.repair_result()
    trial_table = TrialTable(folder, preflight.plan, preflight.config.settings.objective.all)
    require_not_shortened(trial_table)
    preflight = with_new_budget(folder, preflight, trial_table)
    code = None if current_code else folder.code
    if preflight.settings.dry_run:
        _dry_run(preflight, code, trial_table)
        return None
    started = time.monotonic()
    is_compared = is_repeat or (current_code and not retry_failed)
    is_over = is_compared and _is_over(folder, preflight, trial_table)
    if is_over:
        trials = [trial.folder for trial in trial_table.trials]
        plan = preflight.plan
        configs = [plan.trial_config(point, plan.repeats[0]) for point in preflight.points]
        require_same_inputs(folder, configs, trials)
    elif not current_code:
        say_edited(kept_code.find_edited(folder, [preflight.config]))
    with (
        open_context(preflight.config.settings, print_id=print_id) as context,
        _open_launchers(preflight, folder.path, started) as (pool, launcher),
        folder.held(),
    ):
        try:
            preflight, configs = _check(preflight, pool, launcher, code)
        except DataError as error:
            if is_over:
                raise stale_error(folder, str(error)) from error
            raise
        context.mirror.require_not_elsewhere(folder)
        with Signals() as signals:
            with user_code.importable(code):
                if current_code and kept_code.replace(folder, configs):
                    _mark_code_changed(folder, trial_table)
                user_code.snapshot([config.tree for config in configs], folder.code)
            if corrected := folder.config().tree["pinned"].get("corrected"):
                warn(f"this sweep will not go on exactly as it would have: {corrected}.")
                folder.update(exact=False)
            write_plan(folder, preflight.plan)
            folder.write_config(preflight.config)
            folder.update(overrides=merged_words(folder.result().overrides, words))
            _run(folder, preflight, context, launcher, signals, started, retry_failed=retry_failed)
    return folder


def with_new_budget(folder: SweepFolder, preflight: Preflight, table: TrialTable) -> Preflight:
    """Raises if the resume asks for more than the budget covers."""
    settings, plan = preflight.settings, preflight.plan.with_limits(["sweep.trials", "sweep.prune"])
    require_room(plan, settings)
    if not (budget := Budget(table, settings)).covers(0):
        raise ConfigError(
            f"This sweep's configs take {math.ceil(budget.spent)} trainings, which is more than "
            f"sweep.budget={settings.budget:g}. Raise it."
        )
    if settings.budget == folder.config().value("sweep.budget"):
        return preflight
    # A new winner will have to be confirmed again, though against the same trials of the baseline.
    others = (trial for trial in table.trials if trial.candidate is not table.baseline)
    spent = sum(trial.is_confirmation for trial in others)
    return replace(preflight, plan=replace(plan, earlier_confirmations=spent))


def _mark_code_changed(folder: SweepFolder, table: TrialTable) -> None:
    warn("the code has changed, so trials from here on may not compare with earlier ones.")
    folder.update(exact=False)
    for trial in table.trials:
        if trial.step and not trial.is_settled:
            trial.folder.update(exact=False)


def _is_over(folder: SweepFolder, preflight: Preflight, table: TrialTable) -> bool:
    """Whether the sweep has finished, and is not given more trials or longer ones."""
    if preflight.is_grid:
        for point in preflight.points:
            table.candidate_at(point)
    total, before = preflight.trials_with(len(table.candidates)), folder.config()
    # A search whose space ran out has fewer trials than it was asked for.
    is_widened = (total or 0) > max(len(table.trials), folder.result().steps or 0)
    is_widened |= total is None and bool(preflight.settings.max_minutes)
    limits = (*LENGTHS, "sweep.budget", "sweep.confirm")
    is_longer = any(before.value(key) != preflight.config.value(key) for key in limits)
    return folder.result().status.is_success and not (is_widened or is_longer)


def _dry_run(preflight: Preflight, code: Path | None, trial_table: TrialTable | None) -> None:
    """List the trials that would run. `trial_table` has those that already have."""
    with preflight.pool() as pool:
        preflight = preflight if trial_table else _complete(preflight, pool, code)
        preflight, _ = preflight.check(pool, code)
    if preflight.is_grid:
        trials = trial_table.trials if trial_table else []
        done = [(trial.candidate.point, trial.repeat) for trial in trials if trial.is_settled]
        for point, repeat in itertools.product(preflight.points, preflight.plan.repeats):
            if (point, repeat) not in done:
                print_result(" ".join(words_for(point | repeat.settings)))
    else:
        print_result("\n".join(f"{key}={axis.text}" for key, axis in preflight.plan.axes.items()))
    total = preflight.trials or describe_limits(preflight.settings)
    repeats = len(preflight.plan.repeats)
    each = f", with {repeats} for each config" if repeats > 1 else ""
    say(f"The checks passed, and nothing was written. Trials in all: {total}{each}.")


@contextmanager
def _open_launchers(
    preflight: Preflight, path: Path, started: float
) -> Iterator[tuple[Pool, Launcher]]:
    """The pool that checks the trials, and the launcher that runs them, which may be that pool."""
    with ExitStack() as stack:
        launcher: Launcher
        launcher = pool = stack.enter_context(preflight.pool())
        pool.deadline = started + 60 * (preflight.settings.max_minutes or math.inf)
        say("Checking the trials…")
        if not preflight.plan.launcher.is_ours:
            from runner.workers.hydra_launcher import HydraLauncher

            launcher = stack.enter_context(
                HydraLauncher(preflight.plan.launcher, path, preflight.shares.workers)
            )
        # These are slow to import, and there is time to spare while the workers import TensorFlow.
        importlib.import_module("runner.sweep.report")
        if len(preflight.plan.repeats) > 1 or count_seeds(preflight.settings):
            importlib.import_module("scipy.special")
        yield pool, launcher


def _check(
    preflight: Preflight, pool: Pool, launcher: Launcher, code: Path | None
) -> tuple[Preflight, list[Config]]:
    checked = preflight.check(pool, code)
    pool.deadline = math.inf  # From here on, the scheduler sees to it.
    if launcher is not pool:
        pool.close()  # It was there only for the checks.
    return checked


def _run(
    folder: SweepFolder,
    preflight: Preflight,
    context: RunContext,
    launcher: Launcher,
    signals: Signals,
    started: float,
    *,
    retry_failed: bool = False,
) -> None:
    """Run the trials, and write and print the sweep's results."""
    settings = preflight.config.settings
    with context.recording(folder):
        trial_table = TrialTable(folder, preflight.plan, settings.objective.all)
        stop = run_trials(
            folder, preflight, trial_table, launcher, signals, started, retry_failed=retry_failed
        )
        result = close(folder, trial_table, stop)
    say_closing(folder, trial_table, result, time.monotonic() - started)
    export_if_asked(folder, settings.train)


def amend_for_resume(
    earlier: SweepPlan, composer: Composer, overrides: Sequence[Override], trials: Iterable[Folder]
) -> Preflight:
    """An earlier plan with a resume's overrides. Raises if they would make it another sweep."""
    before, plan = Preflight.of(earlier), earlier.amend(composer, overrides)
    repeat = earlier.repeats[0]
    if SEED not in plan.axes and plan.seeds != earlier.seeds:
        raise ConfigError(
            f"To add a seed to this sweep, list them all: seed={repeat.seed},{plan.seeds[0]}."
        )
    if not before.is_grid:
        for key in plan.varied:
            if key not in earlier.axes or earlier.axes[key].dimension != plan.axes[key].dimension:
                raise ConfigError(
                    f"The space of a search cannot change, but {key}={plan.axes[key].text} is new. "
                    "For a new search with it, use rerun."
                )
    if dropped := earlier.axes.keys() - plan.axes.keys():
        raise ConfigError(
            f"The space of a search cannot change, but {min(dropped)} would leave it. For a new "
            "search without it, use rerun."
        )
    digests = dict(earlier.data_digests)
    for point in before.points:
        old, new = earlier.sweep_config(point, repeat), plan.sweep_config(point, repeat)
        changed_keys(old, new)
        if digest := digests.get(data_key(old)):  # The data may have moved, but not changed.
            digests[data_key(new)] = digest
    plan = _with_earlier_values(plan, before, overrides, trials)
    return Preflight.of(replace(plan, data_digests=digests))


def _with_earlier_values(
    plan: SweepPlan, before: Preflight, overrides: Sequence[Override], trials: Iterable[Folder]
) -> SweepPlan:
    """Of the points, seeds and folds that a resume no longer lists, those with trials are kept."""
    earlier, started = before.plan, []
    listed = {one.key: plan.axes[one.key].dimension for one in overrides if one.key in earlier.axes}
    for trial in trials if listed else ():
        if (place := trial.provenance().place) and not place.is_confirmation:
            started.append(
                earlier.complete(place.point) | earlier.repeat_of(trial.config()).settings
            )

    def is_kept(values: Point) -> bool:
        is_listed = all(values[key] in listed[key] for key in values.keys() & listed.keys())
        return is_listed or any(values.items() <= one.items() for one in started)

    folds = [fold for fold in earlier.folds if is_kept({FOLD: fold})]
    if FOLD not in earlier.axes:  # Trials from before the folds were swept have the fixed one.
        folds = [before.config.value(FOLD)] if FOLD in plan.axes else []
    return replace(
        plan,
        earlier_points=list(filter(is_kept, before.points)) if before.is_grid else [],
        earlier_seeds=[seed for seed in earlier.seeds if is_kept({SEED: seed})],
        earlier_folds=folds,
    )


def fetch_sweep(
    takeover: Takeover, preflight: Preflight, sources: Sequence[Config]
) -> Fetched | None:
    """An unfinished sweep of this plan with its trials, if the server has one."""
    if (fetched := takeover.fetch(preflight.config, sources)) is None:
        return None
    sweep, plan = SweepFolder(fetched.folder.path), preflight.plan
    try:
        adopt_pins(fetched.folder, preflight.config)
        sweep.write_config(preflight.config)
        (sweep.path / PLAN).unlink(missing_ok=True)
        for number in sweep.trial_numbers():
            trial, ref = sweep.trial(number), f"{preflight.config.settings.id}/{number}"
            trial.write_config(adopt_pins(trial, _local_config(trial, plan), ref))
        require_not_shortened(TrialTable(sweep, plan, preflight.config.settings.objective.all))
    except (ConfigError, DataError) as error:
        takeover.pass_over(fetched.run_id, error)
        return None
    return fetched


def _local_config(trial: Folder, plan: SweepPlan) -> Config:
    """A trial's config by the local plan. A swept value may name code, so it must be the plan's."""
    place, repeat = trial.provenance().place, plan.repeat_of(trial.config())
    if place is None or not (repeat in plan.repeats or place.is_confirmation):
        raise ConfigError("it has trials with other seeds or folds")
    for key, value in place.point.items():
        is_baseline = (key, value) in (plan.baseline or {}).items()
        if not (is_baseline or (key in plan.axes and value in plan.axes[key].dimension)):
            raise ConfigError(f"it has a trial with another {key}")
    return plan.trial_config(plan.complete(place.point), repeat)
