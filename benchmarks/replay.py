"""The real scheduler, search and pruners, over trials that replay a curve and train nothing."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, cast

from runner.config.compose import Composer
from runner.config.overrides import parse_overrides
from runner.core.hook import Report
from runner.core.signals import Signals
from runner.core.status import Status, Stop
from runner.store.folder import Folder, SweepFolder
from runner.store.journal import Journal
from runner.store.provenance import observe_provenance
from runner.sweep.plan import SweepPlan
from runner.sweep.preflight import Preflight
from runner.sweep.ranking import Leaderboard
from runner.sweep.scheduler import run_trials
from runner.sweep.space import Point
from runner.sweep.trial_table import TrialTable, write_plan
from runner.workers.jobs import Answer, Done, Evaluated, Job, Train
from runner.workers.launchers import CacheAffinity
from runner.workers.requests import Requests

_COMPOSER = Composer()

Curve = Mapping[int, float]
"""The objective by step. A value that is not finite stands for divergence."""


def plan_search(words: Sequence[str], own_values: Point) -> Preflight:
    """A search whose swept settings have `own_values` now, as if a function's defaults."""
    plan = SweepPlan.compose(_COMPOSER, parse_overrides(["sweep.workers=1", *words], sweeping=True))
    return Preflight.of(replace(plan, supplied=own_values))


class Replay:
    """A launcher. As a real trial does, each goes on from where it last stopped."""

    def __init__(
        self,
        curve_of: Callable[[Folder], Curve],
        workers: int = 1,
        split_noise_of: Callable[[Folder], list[float]] = lambda trial: [],
    ) -> None:
        self._curve_of, self._workers, self._split_noise_of = curve_of, workers, split_noise_of
        self._running: dict[Job, Iterator[Answer]] = {}
        self._checkpoints: dict[Path, tuple[int, Stop | None]] = {}

    def sweep(self, path: Path, preflight: Preflight) -> TrialTable:
        """Run the sweep in this folder, or go on with it."""
        folder, config, self._running = SweepFolder(path), preflight.config, {}
        created = SweepFolder.create(path, config, [], observe_provenance())
        with nullcontext() if folder.exists else created:
            write_plan(folder, preflight.plan)
        table = TrialTable(folder, preflight.plan, config.settings.objective.all)
        with folder.held():
            run_trials(folder, preflight, table, self, Signals(), monotonic(), retry_failed=False)
        return table

    def rank(self, preflight: Preflight) -> Leaderboard:
        """Run a sweep without a word, in a folder that is then thrown away."""
        with TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
            return Leaderboard(self.sweep(Path(scratch, "replayed"), preflight))

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._workers

    def affinity(self, key: str) -> CacheAffinity:
        return CacheAffinity.NONE

    def submit(self, job: Job, key: str, minutes: float | None) -> None:
        assert isinstance(job, Train)
        self._running[job] = self._train(Folder(job.folder))

    def answers(self, timeout: float) -> Sequence[tuple[Job, Answer]]:
        news = [(job, next(answers)) for job, answers in self._running.items()]
        self._running = {job: self._running[job] for job, new in news if new == Evaluated()}
        return news

    def release(self, job: Job) -> None:
        """A trial goes on only when it is next asked for news."""

    def interrupt(self, number: int) -> None:
        """No signal is listened for."""

    def _train(self, folder: Folder) -> Iterator[Answer]:
        objective, curve = folder.result().objective, self._curve_of(folder)
        step, stop = self._checkpoints.get(folder.path, (0, None))
        journal, requests = Journal(folder.journal, step), Requests(folder, None)

        def best() -> int:
            return min((at for at in curve if at <= step), key=lambda at: objective.cost(curve[at]))

        stop = stop or requests.at_a_rung(step)
        while stop is None:
            step = min(at for at in curve if at > step)
            names = [objective.metric, *([f"best/{objective.metric}"] if best() == step else [])]
            journal.append(step, dict.fromkeys(names, curve[step]))
            if not math.isfinite(curve[step]):
                stop = Stop("it was not finite", Status.DIVERGED)
            elif step == max(curve):
                stop = Stop("its curve has ended", Status.FINISHED)
            else:
                yield Evaluated()
                stop = requests(Report(step, cast(Any, None)))
        self._checkpoints[folder.path] = step, stop if stop.status.is_final else None
        scored = {"step": best(), "value": curve[best()]}
        folder.end(stop, step=step, best=scored, split_noise=self._split_noise_of(folder))
        yield Done()
