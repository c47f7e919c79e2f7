"""What recording costs the Fashion-MNIST preset: the journal, the checkpoints and MLflow.

    python -m benchmarks.recording_cost [data.path=FOLDER]

The cost is smaller than the drift of most machines from one run to the next, so its parts are
timed inside one run. The mirror's CPU time counts as if training had stood still for all of it.
Its start is shown apart: in a command that overlaps TensorFlow's, which here is already over.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.turns import output_of
from runner.cli import application
from runner.hooks.recording import Checkpointer, Recorder
from runner.run.session import Session
from runner.tracking.mirror_process import MirrorProcess
from runner.utils.environment import keep_freed_memory, prepare_environment

PARTS = {
    "the journal": (Recorder, "__call__", time.perf_counter),
    "checkpoints": (Checkpointer, "__call__", time.perf_counter),
    "the wait for the last sync": (MirrorProcess, "finish", time.perf_counter),
}
_IDLE_SHARE = 0.05


def _mirrors_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def _mirrors_start() -> float:
    """Wait until it is idle, and return the CPU time that it has taken."""
    while True:
        before = _mirrors_seconds()
        time.sleep(1)
        if _mirrors_seconds() - before < _IDLE_SHARE:
            return before


def main() -> None:
    spent: defaultdict[str, float] = defaultdict(float)
    training: dict[str, float] = {}
    stock_follow, stock_run = MirrorProcess.follow, Session.run

    def counting(part: str, owner: type, method: str, clock: Callable[[], float]) -> Any:
        stock = getattr(owner, method)

        def call_and_time(*arguments: Any) -> Any:
            started, answer = clock(), stock(*arguments)
            spent[part] += clock() - started
            return answer

        return patch.object(owner, method, call_and_time)

    def follow(*arguments: Any) -> Any:
        training["start"] = _mirrors_start()
        return stock_follow(*arguments)

    def run(*arguments: Any) -> Any:
        started, result = time.perf_counter(), stock_run(*arguments)
        training["seconds"] = time.perf_counter() - started
        spent["the mirror's CPU time"] = _mirrors_seconds() - training["start"]
        return result

    keep_freed_memory()
    prepare_environment()
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        # A run before it makes the database, as only the first run in a home has to.
        output_of([sys.executable, "run.py", "train.steps=1", f"home={home}"])
        stack.enter_context(patch.object(MirrorProcess, "follow", follow))
        stack.enter_context(patch.object(Session, "run", run))
        for part, place in PARTS.items():
            stack.enter_context(counting(part, *place))
        try:
            application.main(["experiment=fashion_mnist", f"home={home}", *sys.argv[1:]])
        except SystemExit as ending:
            if ending.code:
                raise
    whole = training["seconds"]
    for part, seconds in [*spent.items(), ("in all", sum(spent.values()))]:
        print(f"{part}: {seconds:.2f} s, {seconds / whole:.2%} of {whole:.0f} s")
    print(f"not counted, the mirror's start: {training['start']:.2f} CPU s")


if __name__ == "__main__":
    main()
