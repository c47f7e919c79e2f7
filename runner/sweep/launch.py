"""Starting, resuming and repeating a sweep."""

import importlib
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runner import user_code
from runner.config.compose import Composer
from runner.config.overrides import parse_overrides
from runner.config.resuming import changed_keys
from runner.errors import ConfigError
from runner.record.folder import LOG, SweepFolder, folder_at
from runner.record.home import Home, fresh_id
from runner.record.origin import observe_origin
from runner.run.failures import explaining_full_disk, recording_failure
from runner.signals import Signals
from runner.sweep.closing import close, say_closing
from runner.sweep.ledger import Ledger
from runner.sweep.plan import Plan
from runner.sweep.pool import Pool
from runner.sweep.session import run_trials
from runner.sweep.space import SEED, words_for
from runner.sweep.storage import read_plan, write_plan
from runner.sweep.survey import Survey
from runner.terminal import Capture, capture_noise, say
from runner.tracking.follower import Follower, following


def start(composer: Composer, words: Sequence[str], *, print_id: bool = True) -> SweepFolder | None:
    """Run a new sweep, or continue the one that its `id` names. A dry run has no folder."""
    survey = Survey.of(Plan.compose(composer, parse_overrides(words, sweeping=True)))
    if survey.config.settings.id and (folder := folder_at(_path_of(survey))):
        if not isinstance(folder, SweepFolder):
            raise ConfigError(f"{folder.ref} is a single run. Choose another id for the sweep.")
        return resume(folder, composer, words, print_id=print_id)
    return _start(survey, words, code=None, print_id=print_id)


def rerun(
    original: SweepFolder, composer: Composer, words: Sequence[str], *, current_code: bool
) -> SweepFolder | None:
    plan = read_plan(original).fixing({"id": None, "home": str(Home.of(original).path)})
    plan = plan.amended(composer, parse_overrides(words, sweeping=True))
    plan.data_digests.clear()
    inherited = [word for word in original.result().overrides if not word.startswith("id=")]
    code = None if current_code else original.code
    return _start(Survey.of(plan), [*inherited, *words], code=code, print_id=True)


def _start(
    survey: Survey, words: Sequence[str], *, code: Path | None, print_id: bool
) -> SweepFolder | None:
    identity = survey.config.updated({"id": survey.config.settings.id or fresh_id()})
    survey = Survey.of(survey.plan.identified(identity))
    if survey.settings.dry_run:
        _dry_run(survey, code)
        return None
    Home(Path(identity.settings.home).absolute()).require_writable(identity.settings.name)
    with _surroundings(survey) as around:
        configs = survey.check(around.pool, code)

        def furnish(draft: SweepFolder) -> None:
            write_plan(draft, survey.plan)
            with user_code.importable(code):
                draft.keep_source(*configs)

        with (
            explaining_full_disk("Free some space, or choose another home."),
            Signals() as signals,
            SweepFolder.create(
                _path_of(survey), survey.config, words, observe_origin(), furnish
            ) as folder,
        ):
            around.conduct(folder, signals, print_id=print_id)
    return folder


def resume(
    folder: SweepFolder,
    composer: Composer,
    words: Sequence[str],
    *,
    retry_failed: bool = False,
    current_code: bool = False,
    print_id: bool = True,
) -> SweepFolder | None:
    earlier = read_plan(folder)
    survey = Survey.of(earlier.amended(composer, parse_overrides(words, sweeping=True)))
    _require_resumable(folder, earlier, survey)
    code = None if current_code else folder.code
    if survey.settings.dry_run:
        _dry_run(survey, code)
        return None
    with _surroundings(survey) as around, folder.held():
        configs = survey.check(around.pool, code)
        with Signals() as signals:
            with user_code.importable(code):
                user_code.snapshot([config.tree for config in configs], folder.code)
            write_plan(folder, survey.plan)
            folder.write_config(survey.config)
            around.conduct(folder, signals, print_id=print_id, retry_failed=retry_failed)
    return folder


def _require_resumable(folder: SweepFolder, earlier: Plan, survey: Survey) -> None:
    plan = survey.plan
    if not survey.is_grid:
        for key in plan.varied:
            if key not in earlier.axes or earlier.axes[key].dimension != plan.axes[key].dimension:
                raise ConfigError(
                    f"The space of a search cannot change, but {key}={plan.axes[key].text} is new. "
                    "For a new search with it, use rerun."
                )
    # What is swept may change. For the rest, compare the two plans at the same point.
    point, seed = Survey.of(earlier).points[0], earlier.seeds[0]
    unswept = Plan(earlier.axes, plan.fixed, plan.bases)
    before, after = (each.sweep_config(point, seed) for each in (earlier, unswept))
    newly_swept = {
        key: before.value(key)
        for key in plan.axes.keys() - earlier.axes - before.tree["choices"].keys()
    }
    changed_keys(before, after.updated(newly_swept))
    if SEED not in plan.axes and plan.seeds != earlier.seeds:
        raise ConfigError(
            f"To add a seed to {folder.ref}, list them all: seed={seed},{plan.seeds[0]}."
        )


def _path_of(survey: Survey) -> Path:
    settings = survey.config.settings
    return Path(settings.home).absolute() / settings.name / str(settings.id)


def _dry_run(survey: Survey, code: Path | None) -> None:
    with survey.pool() as pool:
        survey.check(pool, code)
    if survey.is_grid:
        for point, seed in itertools.product(survey.points, survey.plan.seeds):
            print(*words_for(point | {SEED: seed}))
    else:
        print(*(f"{key}={axis.text}" for key, axis in survey.plan.axes.items()), sep="\n")
    say(f"The checks passed, and nothing was written. Trials: {survey.trials or 'as time allows'}.")


@dataclass(frozen=True)
class _Surroundings:
    """The processes and the log that a sweep has around it."""

    survey: Survey
    capture: Capture
    follower: Follower
    pool: Pool
    started: float

    def conduct(
        self, folder: SweepFolder, signals: Signals, *, print_id: bool, retry_failed: bool = False
    ) -> None:
        survey = self.survey
        with recording_failure(folder):
            self.capture.move_to(folder.path / LOG)
            if print_id:
                self.capture.announce(folder.ref)
            self.follower.follow(folder)
            ledger = Ledger(folder, survey.plan, survey.config.settings.objective.all)
            stop = run_trials(folder, survey, ledger, self.pool, signals, retry_failed=retry_failed)
            result = close(folder, ledger, stop)
        say_closing(folder, ledger, result, time.monotonic() - self.started)


@contextmanager
def _surroundings(survey: Survey) -> Iterator[_Surroundings]:
    started, tracking = time.monotonic(), survey.config.settings.tracking
    with capture_noise() as capture, following(tracking) as follower, survey.pool() as pool:
        say("Checking the trials…")
        # Slow to import, and there is time to spare while the workers import TensorFlow.
        importlib.import_module("runner.sweep.report")
        yield _Surroundings(survey, capture, follower, pool, started)
