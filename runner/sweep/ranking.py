"""Putting a sweep's configs in order, and saying how far that order can be trusted."""

import math
from collections.abc import Sequence

from runner.sweep.trial_table import Candidate, Ledger, Trial

_SIGNIFICANCE = 0.05
_SLICES = 4000


def ranked(ledger: Ledger) -> list[Candidate]:
    """By the mean over seeds. A config that fell short under any seed comes after the rest."""

    def standing(candidate: Candidate) -> tuple[bool, bool, float]:
        fell_short = len(candidate.successes) < len(ledger.plan.repeats)
        return not candidate.successes, fell_short, ledger.objectives[0].cost(candidate.mean())

    return sorted((each for each in ledger.candidates.values() if each.trials), key=standing)


def leader(ledger: Ledger) -> Candidate | None:
    return next((each for each in ranked(ledger) if each.successes), None)


def best_trial(ledger: Ledger, candidate: Candidate) -> Trial:
    cost = ledger.objectives[0].cost
    return min(candidate.successes or candidate.trials, key=lambda trial: cost(trial.scores[0]))


def pareto_front(ledger: Ledger) -> list[Candidate]:
    """The configs that no other matches in every objective and beats in one."""
    costs = {
        candidate: [
            objective.cost(candidate.mean(index))
            for index, objective in enumerate(ledger.objectives)
        ]
        for candidate in ledger.candidates.values()
        if candidate.successes
    }
    front: list[Candidate] = []
    # In this order, whatever beats a config comes before it.
    for candidate in sorted(costs, key=costs.__getitem__):
        if not any(_dominates(costs[other], costs[candidate]) for other in front):
            front.append(candidate)
    return front


def _dominates(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def verdict(ledger: Ledger) -> str | None:
    """Whether the leader is really ahead, by Welch's t-test on the scores of the seeds."""
    contenders = [each for each in ranked(ledger) if each.successes][:2]
    if len(contenders) < 2 or len(ledger.objectives) > 1:
        return None
    first, second = (each.values() for each in contenders)
    if min(len(first), len(second)) < 2:
        mend = " Add seed=0,1,2." if len(ledger.plan.repeats) == 1 else ""
        return f"With one seed to go by, the leader cannot be told from the runner-up.{mend}"
    p = _welch_p_value(*contenders)
    if p < _SIGNIFICANCE:
        return f"The leader is ahead of the runner-up by more than the seeds explain (p = {p:.2g})."
    return f"The leader cannot be told from the runner-up with these seeds (p = {p:.2g})."


def _welch_p_value(first: Candidate, second: Candidate) -> float:
    sizes = [len(each.values()) for each in (first, second)]
    errors = [(each.spread() or 0) ** 2 / len(each.values()) for each in (first, second)]
    gap = abs((first.mean() or 0) - (second.mean() or 0))
    if not any(errors):
        return 0.0 if gap else 1.0
    freedom = sum(errors) ** 2 / sum(e**2 / (n - 1) for e, n in zip(errors, sizes, strict=True))
    return _both_tails(gap / math.sqrt(sum(errors)), freedom)


def _both_tails(t: float, freedom: float) -> float:
    """Of Student's distribution, as an integral. Importing SciPy would end each sweep in a wait."""
    width = math.atan2(math.sqrt(freedom), t) / _SLICES
    area = width * sum(math.sin((i + 0.5) * width) ** (freedom - 1) for i in range(_SLICES))
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    return min(1.0, float(2 * area * scale / math.sqrt(math.pi)))
