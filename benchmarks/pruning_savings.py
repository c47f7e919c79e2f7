"""The steps that ASHA saves, and what its pick gives up, over several searches.

python -m benchmarks.pruning_savings HOME ID [OVERRIDE]...

It trains 40 configs of the default space in full, once, as the sweep HOME/pruning/ID. Each search
then takes the config as it stands and 19 of the others, in an order drawn from its seed, and the
real scheduler replays their curves. The noise is that of the best config over five seeds.
"""

import random
import statistics
import sys
from pathlib import Path

import trialrun
from benchmarks.replay import Curve, Replay, plan_search
from runner.store import journal
from runner.store.folder import SweepFolder
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import words_for
from runner.sweep.trial_table import TrialTable, read_trial_table

RECORDED, CONFIGS, SEEDS = 40, 20, 5
COMMON = ("sweep.workers=1", "backend.threads=1", "backend.xla=false", "tracking.mode=offline")


def record_sweep(home: Path, id: str, words: list[str]) -> TrialTable:
    folder = SweepFolder(home / "pruning" / id)
    if not (folder.exists and folder.result().status.is_final):
        trialrun.sweep([*COMMON, f"home={home}", "name=pruning", f"id={id}", *words])
    return read_trial_table(folder)


def replay_sweep(curves: list[Curve], rule: str = "asha") -> TrialTable:
    words = ("sweep=random", f"sweep.trials={len(curves)}", f"sweep.prune={rule}", *COMMON)
    return Replay(lambda trial: curves[int(trial.path.name)]).rank(plan_search(words, {})).table


def main() -> None:
    home, id, words = Path(sys.argv[1]).absolute(), sys.argv[2], sys.argv[3:]
    table = record_sweep(home, id, ["sweep=random", f"sweep.trials={RECORDED}", *words])
    first, *others = (
        journal.curves(journal.read(trial.folder.journal))["val/loss"] for trial in table.trials
    )
    shares, losses = [], []
    for seed in range(SEEDS):
        curves: list[Curve] = [first, *random.Random(seed).sample(others, CONFIGS - 1)]
        pruned = replay_sweep(curves)
        pick, unpruned = Leaderboard(pruned).leader, min(min(one.values()) for one in curves)
        assert pick
        shares.append(sum(trial.step for trial in pruned.trials) / sum(map(max, curves)))
        losses.append(pick.values()[0] - unpruned)
        print(f"{seed}: {shares[-1]:.0%} of the steps, {pick.values()[0]:.4f} for {unpruned:.4f}")
    best = Leaderboard(table).ranked[0]
    seeds = record_sweep(
        home, f"{id}-seeds", [*words, *words_for(best.point), f"seed=range({SEEDS})"]
    )
    print(
        f"On average {statistics.fmean(shares):.0%} of the steps, and val/loss higher by "
        f"{statistics.fmean(losses):.4f}. Seeds vary by {seeds.trials[0].candidate.spread():.4f}."
    )


if __name__ == "__main__":
    main()
