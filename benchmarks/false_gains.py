"""How often a search claims a gain that is not there, and how often it finds one that is.

python -m benchmarks.false_gains [SEARCHES [OVERRIDE]...]

Each simulated search has ten configs, the user's among them, and runs through the real scheduler.
A score is the config's worth, plus the noise of its seed, whose standard deviation is 1. A config
may also be lucky on the validation split, in the same way under every seed.
"""

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.replay import Curve, Replay, plan_search
from runner.store.folder import Folder

CONFIGS, PARTS = 10, 20
SPACE = ("sweep=random", f"+model.which=range({CONFIGS})", f"sweep.trials={CONFIGS}")
WORDS = (*SPACE, "sweep.budget=30", "sweep.prune=null")
CASES = {
    "no setting matters": (0, 0),
    "no setting matters, but the split has luck of 3": (0, 3),
    "one config is better by 3": (3, 0),
}


def count_claims(searches: int, gain: float, luck: float, words: Sequence[str] = ()) -> int:
    """The searches that claim a gain: for the better config, if there is one."""
    search = plan_search([*WORDS, *words], {"model.which": 0})
    claims = 0
    for number in range(searches):
        better = 1 + number % (CONFIGS - 1)

        def score_parts(trial: Folder, number: int = number, better: int = better) -> np.ndarray:
            tree = trial.config().tree
            which = tree["model"].get("which", 0)
            of_split = np.random.default_rng([0, number, which]).normal(size=PARTS) * PARTS**0.5
            of_seed = np.random.default_rng([1, number, which, tree["seed"]]).normal()
            return np.asarray(100 - gain * (which == better) + luck * of_split + of_seed)

        def curve_of(trial: Folder) -> Curve:
            return {1: float(score_parts(trial).mean())}

        def split_noise_of(trial: Folder) -> list[float]:
            parts = score_parts(trial)
            return list((parts - parts.mean()) / (PARTS * (PARTS - 1)) ** 0.5)

        board = Replay(curve_of, split_noise_of=split_noise_of).rank(search)
        assert board.leader
        is_right = not gain or board.leader.settings["model.which"] == better
        claims += bool(board.gain.is_real) and is_right
    return claims


def main() -> None:
    searches = int(sys.argv[1]) if sys.argv[1:] else 200
    for name, (gain, luck) in CASES.items():
        claims = count_claims(searches, gain, luck, sys.argv[2:])
        print(f"{name}: {claims} of {searches} claim a gain", flush=True)


if __name__ == "__main__":
    main()
