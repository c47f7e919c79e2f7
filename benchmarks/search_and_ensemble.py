"""Some minutes of `experiment=table`'s search and then `ensemble`, beside boosted trees.

    python -m benchmarks.search_and_ensemble FOLDER [NAME ...] [--minutes 3] [--set KEY=VALUE]

FOLDER and the trees are those of `benchmarks.first_models`. A search is limited by the clock, so
each line also gives the CPU time that it got.
"""

import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

import trialrun
from benchmarks.first_models import CASES, ROOT, Case, peer
from benchmarks.turns import output_of
from runner.store.folder import Folder, SweepFolder
from runner.store.members import read_members

TABLES = {name: case for name, case in CASES.items() if not case.is_text}
_COMMAND = (sys.executable, str(ROOT / "run.py"))


def cpu_seconds_of(command: Sequence[str]) -> float:
    """Run it, and add up the CPU time of its processes, some of which nobody waits for."""
    seconds = {}
    with tempfile.TemporaryFile("w+") as output:
        main = psutil.Popen(command, stdout=output, stderr=output)
        while main.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for process in (main, *main.children(recursive=True)):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.5)
        if main.returncode:
            output.seek(0)
            sys.exit(output.read())
    return float(sum(seconds.values()))


def run_search(case: Case, folder: Path, overrides: Sequence[str]) -> tuple[dict[str, float], str]:
    """The test scores of the untuned preset, the winner and the ensemble, and what they took."""
    settings = case.settings(folder) | {"drop": f"[{','.join(case.drop)}]"}
    data = [f"data.{key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as home:
        words = ["-m", "experiment=table", *data, f"home={home}", "id=search", *overrides]
        started = time.perf_counter()
        cpu, seconds = cpu_seconds_of([*_COMMAND, *words]), time.perf_counter() - started
        name = output_of([*_COMMAND, "ensemble", "search", "--home", home]).strip()
        sweep, mean = SweepFolder(Path(home, "table/search")), Folder(Path(home, "table", name))
        metrics = mean.result().metrics
        scores = {
            # A search's first trial is the config as it stands.
            "untuned": trialrun.load(sweep.trial(0).path).evaluate("test")[case.metric],
            "winner": metrics[f"winner/test/{case.metric}"] or 0.0,
            "ensemble": metrics[f"test/{case.metric}"] or 0.0,
        }
        counts = f"{len(read_members(mean))} of {len(sweep.trial_numbers())} trials"
    return scores, f"{counts}, searched for {seconds:.0f} s ({cpu:.0f} of CPU)"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.search_and_ensemble", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--set", action="append", default=[], help="an override for the searches")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - TABLES.keys():
        parser.error(f"there is no table {unknown.pop()}")
    overrides, ratios = [f"sweep.max_minutes={arguments.minutes}", *arguments.set], []
    for name in arguments.names or TABLES:
        case, folder = TABLES[name], arguments.folder.absolute()
        trees = statistics.mean(peer(case, folder, [0, 1, 2]))
        scores, effort = run_search(case, folder, overrides)
        ratios.append({side: case.error(one) / case.error(trees) for side, one in scores.items()})
        shown = ", ".join(f"{side} {scores[side]:.4f} ({ratios[-1][side]:.3f})" for side in scores)
        print(f"{name:9} {case.metric:4} trees {trees:.4f}, {shown}; {effort}", flush=True)
    for side in ratios[0]:
        mean = statistics.geometric_mean(each[side] for each in ratios)
        print(f"{side}: the geometric mean of its error over the trees' is {mean:.3f}")


if __name__ == "__main__":
    main()
