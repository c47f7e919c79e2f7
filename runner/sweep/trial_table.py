"""What a sweep's folder holds: its plan, and a table of its trials without their curves."""

import bisect
import itertools
import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from runner.config.dimensions import from_stored, to_stored
from runner.config.objective import Objective
from runner.config.overrides import Override
from runner.config.settings import ObjectiveSettings
from runner.core.status import Status
from runner.errors import ReasonCode
from runner.store import journal, migrate
from runner.store.evaluations import Evaluations
from runner.store.folder import PLAN, Folder, SweepFolder
from runner.store.formats import FORMAT, require_known_format
from runner.sweep.plan import SweepPlan
from runner.sweep.space import Axis, Point, Repeat, label_of
from runner.utils.redaction import redact_values
from runner.workers.launchers import LauncherChoice

# The fields of a plan that are stored as they are. The optional ones are left out when empty.
_REQUIRED = ("earlier_points", "earlier_seeds", "data_digests")
_OPTIONAL = (
    "data_pins",
    "earlier_folds",
    "references",
    "has_default_space",
    "has_baseline",
    "supplied",
    "earlier_confirmations",
    "prior",
    "worker_bytes",
)


@dataclass(eq=False, slots=True)
class Trial:
    number: int
    folder: Folder
    repeat: Repeat
    candidate: "Candidate"
    is_confirmation: bool = False
    status: Status = Status.RUNNING
    reason: str = ""
    reason_code: ReasonCode | None = None
    exit_code: int = 0
    step: int = 0
    best_step: int | None = None
    scores: Sequence[float | None] = (None,)
    """The value of each objective at the best step."""
    tested: dict[str, float | None] = field(default_factory=dict)
    weights_sha256: str | None = None
    objective: Objective | None = None
    """Its own first objective. A script's default one is known only once it has ended."""
    seconds: float = 0.0
    split_noise: Sequence[float] = ()
    is_new: bool = False
    """Whether its folder has just been made, and so already says that it is running."""

    @property
    def is_settled(self) -> bool:
        return self.status.is_final or self.status is Status.FAILED

    @property
    def is_waiting(self) -> bool:
        """Whether it has stopped at a rung, from which ASHA may yet promote it."""
        return self.reason_code is ReasonCode.NOT_PROMOTED

    @property
    def is_at_rest(self) -> bool:
        return self.is_settled or self.is_waiting

    @property
    def has_failed(self) -> bool:
        return self.status in (Status.FAILED, Status.DIVERGED)

    @property
    def label(self) -> str:
        return label_of(self.candidate.settings | self.repeat.settings)

    def refresh(self, objectives: Sequence[Objective]) -> None:
        result = self.folder.result()
        self.status, self.exit_code = result.status, result.exit_code
        self.reason, self.reason_code = result.reason, result.reason_code
        self.step, self.best_step, self.objective = result.step, result.best.step, result.objective
        self.seconds = max(0, result.updated - result.created - result.idle)  # Clocks get reset.
        self.split_noise = result.split_noise
        self.weights_sha256, final = result.weights_sha256, result.metrics
        self.tested = {name: score for name, score in final.items() if name.startswith("test/")}
        others = [objective.metric for objective in objectives[1:]]
        curves = journal.curves(journal.read(self.folder.journal)) if others else {}
        at_best = [
            curves.get(name, {}).get(self.best_step or -1, final.get(name)) for name in others
        ]
        is_comparable = result.objective.metric == objectives[0].metric
        self.scores = [result.best.value if is_comparable else None, *at_best]


@dataclass(eq=False, slots=True)
class Candidate:
    """One config, under all of its seeds and folds."""

    point: Point
    settings: Point
    """The point as it is shown. The baseline's has the values that it leaves to the user's code."""
    trials: list[Trial] = field(default_factory=list)
    confirmations: list[Trial] = field(default_factory=list)
    """Its trials under fresh seeds, which have no part in its score."""
    rung: int = 0
    """The evaluations that ASHA lets its trials train up to, once it has said so."""

    @property
    def successes(self) -> list[Trial]:
        scored = (trial for trial in self.trials if trial.scores[0] is not None)
        return [trial for trial in scored if trial.status.is_success]

    def values(self, objective: int = 0) -> list[float]:
        """The scores of its successful seeds or, if there are none, how far the others came."""
        has_folds = any(trial.repeat.fold is not None for trial in self.trials)
        # Every fold counts, since those that succeeded may be the easy ones.
        trials = self.trials if has_folds else self.successes or self.trials
        scores = (trial.scores[objective] for trial in trials if objective < len(trial.scores))
        return [score for score in scores if score is not None]

    def mean(self, objective: int = 0) -> float | None:
        return statistics.fmean(values) if (values := self.values(objective)) else None

    def spread(self, objective: int = 0) -> float | None:
        return statistics.stdev(values) if len(values := self.values(objective)) > 1 else None


class TrialTable:
    def __init__(
        self, folder: SweepFolder, plan: SweepPlan, objectives: Sequence[Objective]
    ) -> None:
        self.plan, self.objectives = plan, objectives
        self.objective = objectives[0]
        """The objective that ranks the configs."""
        self._configured = self.objective
        self.trials: list[Trial] = []
        self.candidates: dict[str, Candidate] = {}
        """The configs so far, keyed by their digest."""
        self._evaluations: dict[tuple[Trial, str], Evaluations] = {}
        for number in folder.trial_numbers():
            stored = folder.trial(number)
            place, repeat = stored.provenance().place, plan.repeat_of(stored.config())
            assert place
            candidate = self.candidate_at(plan.complete(place.point))
            candidate.rung = max(candidate.rung, stored.requested_after("wait") or 0)
            trial = Trial(number, stored, repeat, candidate, place.is_confirmation)
            self.add(trial).refresh(objectives)
        self.follow_objective()

    def follow_objective(self) -> bool:
        """Rank by what the trials that succeeded have used. Returns whether that is a change.

        A script's default is `train/loss` if its last `fit` has no validation.
        """
        found = [one.objective for one in self.trials if one.status.is_success and one.objective]
        first = found[0] if found and self._configured not in found else self._configured
        if first == self.objective:
            return False
        self.objective, self.objectives = first, [first, *self.objectives[1:]]
        for trial in self.trials:
            if trial.status is not Status.RUNNING:
                trial.refresh(self.objectives)
        return True

    def candidate_at(self, point: Point) -> Candidate:
        """The candidate with this point's config. It is added if there is none yet."""
        settings = self.plan.baseline_values if point == self.plan.baseline else point
        return self.candidates.setdefault(self.plan.digest(point), Candidate(point, settings))

    @property
    def baseline(self) -> Candidate | None:
        """The config as it stands, if the search began with that."""
        first = next(iter(self.candidates.values()), None)
        return None if self.plan.baseline is None else first

    def may_win(self, candidate: Candidate) -> bool:
        """A baseline outside the ranges that were typed is there only to be compared with."""
        plan = self.plan
        return candidate is not self.baseline or plan.has_default_space or plan.has_baseline_inside

    def add(self, trial: Trial) -> Trial:
        candidate = trial.candidate
        own = candidate.confirmations if trial.is_confirmation else candidate.trials
        for trials in (self.trials, own):
            bisect.insort(trials, trial, key=lambda each: each.number)
        return trial

    def confirmations(self, candidate: Candidate, index: int) -> list[Trial]:
        """A config's trials under one fresh seed, in the order of the folds."""
        repeats = self.plan.fresh_repeats(index)
        return [one for each in repeats for one in candidate.confirmations if one.repeat == each]

    def count_confirmations(self) -> int:
        return sum(trial.is_confirmation for trial in self.trials)

    def evaluations(self, trial: Trial) -> Evaluations:
        """Those of the objective, as far as they were read. Call `update` on them to read on."""
        if (key := (trial, self.objective.metric)) not in self._evaluations:
            self._evaluations[key] = Evaluations(trial.folder.journal, self.objective.metric)
            self._evaluations[key].update()
        return self._evaluations[key]

    @property
    def next_number(self) -> int:
        return self.trials[-1].number + 1 if self.trials else 0

    def free_numbers(self) -> Iterator[int]:
        """A grid's trials may start out of order, so one that was stopped can have gaps."""
        taken = {trial.number for trial in self.trials}
        return (number for number in itertools.count() if number not in taken)

    def counts(self) -> Counter[Status]:
        return Counter(trial.status for trial in self.trials)

    def progress(self) -> dict[str, object]:
        """The sweep's progress, as `sweep.json` stores it."""
        step = sum(trial.is_at_rest and not trial.is_confirmation for trial in self.trials)
        return {"step": step, "counts": self.counts(), "objective": self.objective}

    def missing_repeats(self, candidate: Candidate) -> list[Repeat]:
        tried = {trial.repeat for trial in candidate.trials}
        return [repeat for repeat in self.plan.repeats if repeat not in tried]

    def scores(self, candidate: Candidate) -> list[float] | None:
        """A config's best value so far of each objective, unless one of its trials went wrong."""
        if any(trial.has_failed for trial in candidate.trials):
            return None
        means = [candidate.mean(index) for index in range(len(self.objectives))]
        scores = [mean for mean in means if mean is not None and math.isfinite(mean)]
        return scores if len(scores) == len(means) else None

    def has_finished(self, candidate: Candidate) -> bool:
        """Whether it has a score under every seed and fold."""
        return len(candidate.successes) == len(self.plan.repeats)

    def is_complete(self, candidate: Candidate) -> bool:
        is_settled = all(trial.is_settled for trial in candidate.trials)
        return is_settled and not self.missing_repeats(candidate)


def write_plan(folder: SweepFolder, plan: SweepPlan) -> None:
    stored = {
        "format": FORMAT,
        "axes": [
            vars(axis) | {"dimension": to_stored(axis.dimension)} for axis in plan.axes.values()
        ],
        # Each value under its own key, which is how the redactor knows a secret.
        "fixed": [{override.prefix + override.key: override.value} for override in plan.fixed],
        "bases": plan.bases,
        "launcher": vars(plan.launcher),
        **{name: getattr(plan, name) for name in _REQUIRED},
        **{name: getattr(plan, name) for name in _OPTIONAL if getattr(plan, name)},
    }
    folder.write_checksummed(PLAN, json.dumps(redact_values(stored), indent=2))


def read_plan(folder: SweepFolder) -> SweepPlan:
    with folder.reading(PLAN) as text:
        stored = dict(json.loads(text))
        require_known_format(stored["format"], folder.path / PLAN)
        stored = migrate.plan(stored, folder.signature_texts)
        pinned = stored.get("references", {})
        stored["references"] = {ref: folder.after_a_move(pinned[ref]) for ref in pinned}
        axes = [
            Axis(**axis | {"dimension": from_stored(axis["dimension"])}) for axis in stored["axes"]
        ]
        return SweepPlan(
            axes={axis.key: axis for axis in axes},
            fixed=[_override(*item) for entry in stored["fixed"] for item in entry.items()],
            bases=stored["bases"],
            launcher=LauncherChoice(**stored["launcher"]),
            **{name: stored[name] for name in _REQUIRED},
            **{name: stored[name] for name in _OPTIONAL if name in stored},
        )


def _override(word: str, value: object) -> Override:
    key = word.lstrip("+~")
    return Override(key, value, prefix=word.removesuffix(key))


def read_trial_table(folder: SweepFolder) -> TrialTable:
    objectives = ObjectiveSettings.model_validate(folder.config().value("objective")).all
    return TrialTable(folder, read_plan(folder), objectives)
