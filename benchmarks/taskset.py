"""The regret of a search on TaskSet's real curves, beside Optuna's TPE with two of its pruners.

python -m benchmarks.taskset TABLE [--seeds N] [--budget N] [--start adam|poor]

TABLE is a CSV file with a row for each task and config: `task`, Adam's eight settings, and `loss_0`
to `loss_50`. A draw takes the nearest config that the search has not had. Every search starts from
the same one: Keras's Adam, or one drawn from the worse half. Its pick is its best config that was
trained in full. Regret is 0 at the task's best, and 1 at its median or, if lower, at the loss
before training. The table has one curve for a config, so here confirming costs, and tells nothing.
"""

import math
import statistics
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import optuna
import pandas

from benchmarks.replay import Curve, Replay, plan_search
from runner.store.folder import Folder

Values = dict[str, float]

# Each is searched on a log scale, and the betas by their distance from 1.
ADAM = {"learning_rate": 1e-3, "beta1": 0.1, "beta2": 1e-3, "epsilon": 1e-7}
ADAM |= dict.fromkeys(("l1", "l2", "linear_decay", "exponential_decay"), 0.0)
FIRST_RUNG, REDUCTION = 2, 3


class Task:
    def __init__(self, rows: pandas.DataFrame) -> None:
        values = rows[list(ADAM)].assign(beta1=1 - rows["beta1"], beta2=1 - rows["beta2"])
        self.values = values.clip(lower=1e-12)
        self.ranges = {name: (float(of.min()), float(of.max())) for name, of in self.values.items()}
        logs = np.log(self.values.to_numpy())
        self._low, self._span = logs.min(0), np.ptp(logs, axis=0)
        self.places = (logs - self._low) / self._span
        losses = rows.filter(like="loss_").to_numpy()
        self.curves = losses[:, 1:]
        has_diverged = np.cumsum(~np.isfinite(self.curves), axis=1) > 0
        self.scores = np.where(has_diverged, np.inf, self.curves).min(1)
        self._best = self.scores.min()
        self._chance = min(np.median(self.scores), np.nanmedian(losses[:, 0]))

    def start(self, kind: str, seed: int) -> Values:
        if kind == "adam":
            return {name: float(np.clip(ADAM[name], *self.ranges[name])) for name in ADAM}
        row = np.random.default_rng(seed).choice(np.argsort(self.scores)[len(self.scores) // 2 :])
        return {name: float(value) for name, value in self.values.iloc[row].items()}

    def open_search(self) -> Callable[[Values], Curve]:
        """A function from a draw to its curve, which gives no two draws the same one."""
        taken: dict[tuple[float, ...], int] = {}

        def curve_at(values: Values) -> Curve:
            if (key := tuple(values[name] for name in ADAM)) not in taken:
                distances = ((self.places - (np.log(key) - self._low) / self._span) ** 2).sum(1)
                distances[list(taken.values())] = np.inf
                taken[key] = int(distances.argmin())
            return dict(enumerate(map(float, self.curves[taken[key]]), 1))

        return curve_at

    def regret(self, loss: float | None) -> float:
        loss = math.inf if loss is None else loss
        return float(min(1, (loss - self._best) / (self._chance - self._best)))


def ours(confirm: str, task: Task, first: Values, budget: int, seed: int) -> float | None:
    curve_at = task.open_search()

    def curve_of(trial: Folder) -> Curve:
        place = trial.provenance().place
        assert place
        return curve_at(first | {key.partition(".")[2]: one for key, one in place.point.items()})

    space = [f"+model.{name}=tag(log,interval{span})" for name, span in task.ranges.items()]
    words = [
        "sweep=tpe",
        f"sweep.budget={budget}",
        f"sweep.confirm={confirm}",
        f"sweep.seed={seed}",
    ]
    search = plan_search([*words, *space], {f"model.{name}": first[name] for name in first})
    leader = Replay(curve_of).rank(search).leader
    return leader.mean() if leader else None


def optunas(pruner: str, task: Task, first: Values, budget: int, seed: int) -> float | None:
    length, curve_at = task.curves.shape[1], task.open_search()
    pruners = {
        "hyperband": optuna.pruners.HyperbandPruner(FIRST_RUNG, length, REDUCTION),
        "halving": optuna.pruners.SuccessiveHalvingPruner(FIRST_RUNG, REDUCTION),
    }
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=pruners[pruner])
    study.enqueue_trial(first)
    left, finished = budget * length, []
    while left:
        trial, best, state = study.ask(), math.inf, optuna.trial.TrialState.PRUNED
        values = {name: trial.suggest_float(name, *task.ranges[name], log=True) for name in ADAM}
        for step, loss in curve_at(values).items():
            left -= 1
            if not math.isfinite(loss):
                break
            trial.report(best := min(best, loss), step)
            if step == length:
                state = optuna.trial.TrialState.COMPLETE
                finished.append(best)
            elif not left or trial.should_prune():
                break
        study.tell(trial, best if state is optuna.trial.TrialState.COMPLETE else None, state)
    return min(finished, default=None)


SEARCHES = {
    "trialrun": partial(ours, "0"),
    "confirming": partial(ours, "auto"),
    "hyperband": partial(optunas, "hyperband"),
    "halving": partial(optunas, "halving"),
}


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.taskset", description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--budget", type=int, default=10)
    parser.add_argument("--start", action="append", choices=["adam", "poor"])
    parser.add_argument("--search", action="append", choices=SEARCHES)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks = {name: Task(rows) for name, rows in pandas.read_csv(arguments.table).groupby("task")}
    for start in arguments.start or ["adam", "poor"]:
        for search in arguments.search or SEARCHES:
            regrets = defaultdict(list)
            for name, task in tasks.items():
                for seed in range(arguments.seeds):
                    loss = SEARCHES[search](task, task.start(start, seed), arguments.budget, seed)
                    regrets[name].append(task.regret(loss))
            every = [regret for of in regrets.values() for regret in of]
            error = statistics.stdev(every) / math.sqrt(len(every))
            by_task = " ".join(f"{statistics.fmean(of):.2f}" for of in regrets.values())
            mean = f"{statistics.fmean(every):.3f} ± {error:.3f}"
            print(f"from {start:<5} {search:<11} {mean}   by task: {by_task}", flush=True)


if __name__ == "__main__":
    main()
