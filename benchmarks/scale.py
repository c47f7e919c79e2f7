"""How soon trialrun answers, and how its time and memory grow with the work.

    python -m benchmarks.scale [answers] [trials] [steps]

Every start has an empty home and a live MLflow mirror. Memory is each process's peak.
"""

import compileall
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from runner.utils.environment import our_root

TRIALRUN = [sys.executable, str(our_root() / "run.py")]
MLP = ["model.widths=[64]", "id=measured"]
LISTED_RUNS = 5000
QUERY = ["--where", "optimizer.lr=0.001", "--sort", "val/accuracy"]


@dataclass
class Usage:
    seconds: float = 0
    first_trial: float = 0
    cpu_seconds: dict[int, float] = field(default_factory=dict)
    """By process."""
    megabytes: dict[str, float] = field(default_factory=dict)
    """By role."""

    def __str__(self) -> str:
        memory = ", ".join(f"{role} {size:.0f} MB" for role, size in self.megabytes.items())
        return f"{self.seconds:.1f} s, {sum(self.cpu_seconds.values()):.1f} CPU s; {memory}"


def measure(*words: str) -> Usage:
    usage = Usage()
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        main = psutil.Popen([*TRIALRUN, *words, f"home={home}"], stdout=output, stderr=output)
        while main.poll() is None:
            with suppress(psutil.Error):
                for process in (main, *main.children(recursive=True)):
                    _sample(process, main, usage)
            if not usage.first_trial and Path(home, "digits/measured/trials/0/run.log").exists():
                usage.first_trial = time.perf_counter() - started
            time.sleep(0.2)
        usage.seconds = time.perf_counter() - started
        if main.returncode:
            output.seek(0)
            sys.exit(output.read())
    return usage


def _sample(process: psutil.Process, main: psutil.Process, usage: Usage) -> None:
    command = " ".join(process.cmdline())
    usage.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
    helpers = {"tracking.mirror_main": "mirror", "fork_server": "a worker"}
    role = "main" if process is main else next((helpers[k] for k in helpers if k in command), None)
    if role:
        usage.megabytes[role] = max(usage.megabytes.get(role, 0), process.memory_info().rss / 1e6)


def answers() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        empty, full = Path(scratch, "empty"), Path(scratch, "full")
        _fill(full)
        for label, words, code in (
            ("--help", ["--help"], 0),
            ("a mistyped key", ["optimizer.lrr=1"], 2),
            ("runs", ["runs", f"--home={empty}"], 0),
            (f"runs, with {LISTED_RUNS:,}", ["runs", f"--home={full}"], 0),
            ("and --where, --sort", ["runs", f"--home={full}", *QUERY], 0),
        ):
            seconds, cpu = zip(*(_answer(words, code) for _ in range(5)), strict=True)
            print(
                f"{label}: {statistics.median(seconds):.2f} s, {statistics.median(cpu):.2f} CPU s"
            )


def _answer(words: list[str], code: int) -> tuple[float, float]:
    started, cpu = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4])
    done = subprocess.run([*TRIALRUN, *words], capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(done.stderr)
    return time.perf_counter() - started, sum(psutil.Process().cpu_times()[2:4]) - cpu


def _fill(home: Path) -> None:
    """With copies of one real run's result, which is all that `runs` reads."""
    words = [*MLP, "train.steps=50", "tracking.mode=offline", f"home={home}"]
    subprocess.run([*TRIALRUN, *words], capture_output=True, check=True)
    result = json.loads((home / "digits/measured/result.json").read_text())
    for id in (f"copy-{number}" for number in range(1, LISTED_RUNS)):
        (home / "digits" / id).mkdir()
        for name in ("config.yaml", "origin.json", "metrics.jsonl"):
            shutil.copy(home / "digits/measured" / name, home / "digits" / id)
        (home / "digits" / id / "result.json").write_text(json.dumps(result | {"id": id}, indent=2))


def trials() -> None:
    for count in (100, 1000):
        rates = f"optimizer.lr=range(0.00001,{(count + 1) / 100_000},0.00001)"
        work = ["train.steps=200", "train.eval_every=100", "backend.xla=false"]
        usage = measure("-m", *MLP, *work, rates, "sweep.workers=2")
        print(f"a grid of {count:,}: first trial after {usage.first_trial:.1f} s; {usage}")


def steps() -> None:
    for count in (100_000, 1_000_000):
        usage = measure(*MLP, f"train.steps={count}", "train.eval_every=2000")
        print(f"{count:,} steps: {usage}")


def main() -> None:
    # As an installer would have, even where Python is told to write no bytecode.
    for package in ("runner", "data", "models", "hydra_plugins"):
        compileall.compile_dir(our_root() / package, quiet=1)
    for part in (answers, trials, steps):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()


if __name__ == "__main__":
    main()
