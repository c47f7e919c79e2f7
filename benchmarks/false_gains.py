"""How often a search claims a gain that is not there, and how often it finds one that is.

python -m benchmarks.false_gains [SEARCHES [OVERRIDE]...]

Each simulated search has ten configs, the user's among them, and runs through the real scheduler.
A score is the config's worth, plus the noise of its seed, whose standard deviation is 1. A config
may also be lucky on the validation split, in the same way under every seed.
"""

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.replay import Replay, plan_search
from runner.store.folder import Folder
from runner.sweep.ranking import Leaderboard

CONFIGS, PARTS = 10, 20
SPACE = ("sweep=random", f"+model.which=range({CONFIGS})", f"sweep.trials={CONFIGS}")
WORDS = (*SPACE, "sweep.budget=30", "sweep.prune=null")
CASES = {
    "no setting matters": (0, 0),
    "no setting matters, but the split has luck of 3": (0, 3),
    "one config is better by 3": (3, 0),
}


def simulate(
    search: int, config: int, seed: int, gain: float, luck: float
) -> tuple[float, list[float]]:
    """A trial's score, and its deviations on the parts of the split."""
    of_split = np.random.default_rng([0, search, config]).normal(size=PARTS) * PARTS**0.5
    of_seed = np.random.default_rng([1, search, config, seed]).normal()
    parts = 100 - gain * (config == _better_config(search)) + luck * of_split + of_seed
    return float(parts.mean()), list((parts - parts.mean()) / (PARTS * (PARTS - 1)) ** 0.5)


def _better_config(search: int) -> int:
    return 1 + search % (CONFIGS - 1)


def is_claimed(board: Leaderboard, search: int, gain: float) -> bool:
    """Whether it claims a gain: for the better config, if there is one."""
    assert board.leader
    is_right = not gain or board.leader.settings["model.which"] == _better_config(search)
    return bool(board.gain.is_real) and is_right


def count_claims(searches: int, gain: float, luck: float, words: Sequence[str] = ()) -> int:
    preflight = plan_search([*WORDS, *words], {"model.which": 0})

    def claims(search: int) -> bool:
        def outcome(trial: Folder) -> tuple[float, list[float]]:
            tree = trial.config().tree
            return simulate(search, tree["model"].get("which", 0), tree["seed"], gain, luck)

        replay = Replay(lambda one: {1: outcome(one)[0]}, 1, lambda one: outcome(one)[1])
        return is_claimed(replay.rank(preflight), search, gain)

    return sum(map(claims, range(searches)))


def main() -> None:
    searches = int(sys.argv[1]) if sys.argv[1:] else 200
    for name, (gain, luck) in CASES.items():
        claims = count_claims(searches, gain, luck, sys.argv[2:])
        print(f"{name}: {claims} of {searches} claim a gain", flush=True)


if __name__ == "__main__":
    main()
