"""The steps that ASHA saves, and the accuracy it gives up, on the same 40 random draws.

python -m benchmarks.pruning_savings [sweep.seed=N]
"""

import sys
import tempfile

import trialrun

SEARCH = (
    *("sweep=random", "sweep.trials=40", "optimizer.lr=tag(log,interval(1e-6,1))"),
    *("objective.metric=val/accuracy", "tracking.mode=offline"),
)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        for rule in ("null", "asha"):
            result = trialrun.sweep([*SEARCH, f"sweep.prune={rule}", f"home={home}", *sys.argv[1:]])
            steps = result.trials["step"].sum()
            print(f"sweep.prune={rule}: {steps:,} steps, best val/accuracy {result.best_value:.4f}")


if __name__ == "__main__":
    main()
