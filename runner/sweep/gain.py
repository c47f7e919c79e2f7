"""What a search has gained over the user's config, and whether luck could explain it."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from runner.core.status import Status
from runner.store.result import Gain
from runner.sweep.folds import has_added_folds
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.utils.terminal import number

FINALISTS = 3
_ERROR_RATE = 0.05

Round = list[Trial]
"""One config under one fresh seed, on every fold."""


def play_off(table: TrialTable, finalists: Sequence[Candidate]) -> Candidate | None:
    """The best by the search and the first fresh seed together, once all have had that seed."""
    rounds = {one: table.confirmations(one, 0) for one in finalists}
    folds = len(table.plan.folds)
    if any(sum(one.is_settled for one in trials) < folds for trials in rounds.values()):
        return finalists[0]

    def cost(candidate: Candidate) -> float:
        trials = [*candidate.trials, *rounds[candidate]]
        return math.inf if any(one.has_failed for one in trials) else _mean_cost(table, trials)

    return min(finalists, key=cost, default=None)


def measure_gain(table: TrialTable, challenger: Candidate | None) -> Gain:
    baseline = table.baseline
    if not (challenger and baseline and table.has_finished(baseline)):
        return Gain()
    rounds = (
        (table.confirmations(baseline, index), table.confirmations(challenger, index))
        for index in range(1, len(challenger.confirmations) + 1)
    )
    pairs = [pair for pair in rounds if all(_is_whole(table, trials) for trials in pair)]
    trial = challenger.trials[0].number
    has_failed = any(one.has_failed for one in challenger.confirmations)
    if len(pairs) < 2:
        value = _mean_cost(table, baseline.trials) - _mean_cost(table, challenger.trials)
        is_real = False if has_failed else None
        return Gain(trial=trial, baseline=baseline.mean(), value=value, is_real=is_real)
    before, after = ([_mean_cost(table, pair[side]) for pair in pairs] for side in (0, 1))
    value, split = statistics.fmean(before) - statistics.fmean(after), _split_variance(pairs)
    seed_variance = (statistics.variance(before) + statistics.variance(after)) / len(pairs)
    unchanged = table.objective.cost(statistics.fmean(before))
    if value > 0 and not seed_variance and split is None:  # Nothing tells how much is luck.
        return Gain(trial=trial, baseline=unchanged, value=value, seeds=len(pairs))
    margin = _quantile(2 * len(pairs) - 2, _ERROR_RATE / 2) * math.sqrt(seed_variance)
    if split is not None:
        # The same examples chose the challenger, so it is the luckiest on them of all the configs.
        chance = _ERROR_RATE / max(2, len(table.candidates) - 1)
        freedom = sum(len(one.split_noise) - 1 for one in pairs[0][0])
        margin = math.hypot(margin, _quantile(freedom, chance) * math.sqrt(split))
    return Gain(
        trial=trial,
        baseline=unchanged,
        value=value,
        low=value - margin,
        high=value + margin,
        seeds=len(pairs),
        has_split_noise=split is not None,
        is_real=value > margin and not has_failed,
    )


def _is_whole(table: TrialTable, trials: Round) -> bool:
    scored = sum(one.status.is_success and one.scores[0] is not None for one in trials)
    return scored == len(table.plan.folds)


def _mean_cost(table: TrialTable, trials: Sequence[Trial]) -> float:
    return statistics.fmean(table.objective.cost(trial.scores[0]) for trial in trials)


def _split_variance(pairs: Sequence[tuple[Round, Round]]) -> float | None:
    """How much the gain would vary with other validation examples. None if that is not known."""
    try:
        noise = np.array([[_join_noise(trials) for trials in pair] for pair in pairs])
    except ValueError:  # Their parts are not the same.
        return None
    if not noise.size:
        return None
    differences = noise[:, 0] - noise[:, 1]
    # Only what two seeds have in common. The rest is in the variance between the seeds already.
    shared = [first @ second for first, second in itertools.combinations(differences, 2)]
    return max(0.0, float(np.mean(shared)))


def _join_noise(trials: Round) -> list[float]:
    return [value / len(trials) for trial in trials for value in trial.split_noise]


def _quantile(freedom: int, tail: float) -> float:
    from scipy import special  # `scipy.stats` takes a second to import.

    return float(special.stdtrit(freedom, 1 - tail))


def describe(gain: Gain, table: TrialTable) -> str:
    """The summary's row. It is empty until there is something to compare."""
    baseline = table.baseline
    if not (baseline and table.is_complete(baseline)):
        return ""
    unchanged = f"the config as it stands (trial {baseline.trials[0].number})"
    if fell_short := [trial for trial in baseline.trials if trial not in baseline.successes]:
        return f"not known, since {unchanged} ended as {fell_short[0].status}"
    if gain.value is None:
        return _describe_no_challenger(table, unchanged)
    if gain.value <= 0 and not gain.seeds:
        return f"nothing: no trial beat {unchanged}, so keep that"
    share = f" ({gain.value / abs(gain.baseline):.1%})" if gain.baseline else ""
    had = f"{table.objective.metric} {number(gain.baseline)}"
    text = f"{number(gain.value)}{share} over {unchanged}, which had {had}"
    if not gain.seeds:
        return f"{text}. It is not confirmed, and may be luck"
    if gain.is_real is None:
        return f"{text}. Fresh seeds changed no score, so it is not confirmed, and may be luck"
    noise = "and the validation split" if gain.has_split_noise else "alone"
    return (
        f"{text}, for trial {gain.trial}'s config under {gain.seeds} fresh seeds. Its 95% interval "
        f"is {number(gain.low)} to {number(gain.high)}, by the noise of the seeds {noise}"
    )


def _describe_no_challenger(table: TrialTable, unchanged: str) -> str:
    if any(trial.status is Status.PRUNED for trial in table.trials):
        return f"nothing: no other config was trained in full, so keep {unchanged}"
    text = f"not known, since only {unchanged} finished"
    if any(trial.has_failed for trial in table.trials):
        return text
    one_split = ", or set data.folds=null" if has_added_folds(table.plan) else ""
    return f"{text}. Give the search more time or trials{one_split}"


def advise(gain: Gain) -> str | None:
    if gain.is_real is None:
        return None
    if gain.is_real:
        return f"The gain is real: use the config of trial {gain.trial}."
    if gain.high is not None and gain.high < 0:
        return "The best other config is really worse, so keep the present config."
    return "No config was shown to be really better, so keep the present config."
