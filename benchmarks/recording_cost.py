"""What recording costs the Fashion-MNIST preset: the journal, the checkpoints and MLflow.

    python -m benchmarks.recording_cost [data.path=FOLDER]

The cost is smaller than the drift of most machines from one run to the next, so its parts are
timed inside one run. The mirror's CPU time counts as if training had stood still for all of it.
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import psutil

import trialrun
from runner.hooks.recording import Checkpointer, Recorder
from runner.run.session import Session
from runner.tracking.follower import Follower

PARTS = {
    "the journal": (Recorder, "__call__"),
    "checkpoints": (Checkpointer, "__call__"),
    "the wait for the last sync": (Follower, "finish"),
}
MIRROR = "the mirror's CPU time"


def _mirrors_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main() -> None:
    spent: Counter[str] = Counter()

    def counting(part: str, owner: type, method: str, clock: Any) -> Any:
        stock = getattr(owner, method)

        def counted(*arguments: Any) -> Any:
            started, answer = clock(), stock(*arguments)
            spent[part] += clock() - started
            return answer

        return patch.object(owner, method, counted)

    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        for part, place in PARTS.items():
            stack.enter_context(counting(part, *place, time.perf_counter))
        # A run before it makes the database, as only the first run in a home has to.
        trialrun.run(["train.steps=1", "diagnostics.pictures=false", f"home={home}"])
        stack.enter_context(counting(MIRROR, Session, "run", _mirrors_seconds))
        spent.clear()
        started = time.perf_counter()
        trialrun.run(["experiment=fashion_mnist", f"home={home}", *sys.argv[1:]])
        whole = time.perf_counter() - started
    for part, seconds in [*spent.items(), ("in all", spent.total())]:
        print(f"{part}: {seconds:.2f} s, {seconds / whole:.2%} of {whole:.0f} s")


if __name__ == "__main__":
    main()
