"""Steps per second in one long run: trialrun, a tuned `fit`, and PyTorch."""

import importlib.util
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.turns import Outcome, Side, one_round, output_of, report
from benchmarks.works import PARTS, WORKS
from runner.store import journal
from runner.utils.environment import our_root
from runner.utils.machine import available_cores
from tests.workloads import random_game

_RANDOM_GAMES = 400


def compare(name: str, path: str | None, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work, data = WORKS[name], path or _own_data(name, Path(scratch))
        words = [*work.words, *[f"data.path={data}"] * bool(data)]
        batches = Path(scratch, "batches.npz")

        def fit(tuning: dict[str, Any]) -> Outcome:
            return Outcome(**_peer("peer_fit", json.dumps(tuning), name, batches, *words))

        tuning = _peer("peer_fit", "prepare", name, batches, *words)
        # Each in a process of its own, since TensorFlow sets its threads only once.
        cores, briefly = available_cores(), {"steps": work.steps // 2}
        tuning = max(
            (tuning | {"threads": each} for each in ((cores, cores), (1, cores), (1, 1))),
            key=lambda each: fit(each | briefly).figure,
        )
        label = " ".join(f"{key}={value}" for key, value in tuning.items())
        sides: dict[str, Side] = {
            "trialrun": partial(_ours, words, work.steps),
            f"fit, {label}": partial(fit, tuning),
        }
        if name == "mlp":
            sides["a bare XLA loop"] = lambda: Outcome(**_peer("peer_bare", batches))
        if importlib.util.find_spec("torch"):
            sides["PyTorch eager"] = lambda: Outcome(**_peer("peer_torch", name, batches))
        else:
            print("PyTorch is left out. To have it: .venv/bin/pip install torch", file=sys.stderr)
        outcomes = [one_round(sides) for _ in range(rounds)]
        report(f"{name}: steps per second", outcomes, is_time=False)


def _own_data(name: str, folder: Path) -> Path | None:
    if name == "dual_net":
        games = "".join(random_game(seed, 40) for seed in range(_RANDOM_GAMES))
        (file := folder / "games.sgf").write_text(games)
        return file
    return our_root() / "runner/**/*.py" if name == "byte_gru" else None


def _peer(module: str, *words: object) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(
        output_of([sys.executable, "-m", f"benchmarks.{module}", *words])
    )
    return found


def _ours(words: list[str], steps: int) -> Outcome:
    """As a user would run it: with MLflow and the default diagnostics."""
    part = steps // PARTS
    lengths = [
        f"train.steps={steps}",
        f"train.eval_every={steps}",
        f"train.log_every={min(steps // 20, 500)}",
        "diagnostics.every=1000",  # The default in a long run.
    ]
    with tempfile.TemporaryDirectory() as home:
        output_of([sys.executable, "run.py", *words, *lengths, f"home={home}", "name=a", "id=b"])
        entries = list(journal.read(Path(home, "a/b/metrics.jsonl")))
    # The last interval is left out, since it ends with the validation.
    times = [(each.step, each.time) for each in entries if "train/loss" in each.metrics][:-1]
    (first, start), *_, (last, end) = (each for each in times if each[0] >= part)
    (loss,) = (each.metrics["val/loss"] for each in entries if "val/loss" in each.metrics)
    return Outcome((last - first) / (end - start), loss)
