"""Some minutes of `experiment=table`'s search and then `ensemble`, beside boosted trees.

    python -m benchmarks.search_and_ensemble FOLDER RESULTS [NAME ...] [--splits 0 1 2]
        [--minutes 3] [--set KEY=VALUE]

It needs `pip install catboost`.
FOLDER is that of `benchmarks.first_models`. Each finished case adds a line of JSON to the file
RESULTS, and is not run again. A search is limited by the clock, so a line also has its CPU time.

NAME_2k is a sample of 2,000 rows, drawn anew for each split, and tested on up to 10,000 others.
"""

import json
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import catboost
import pandas as pd
import psutil

from benchmarks.first_models import CASES, ROOT, Case, ours, peer, peer_data, score
from benchmarks.turns import output_of
from runner.store.folder import Folder, SweepFolder
from runner.store.members import read_members

_SAMPLED, _SAMPLE_ROWS, _TEST_ROWS = "_2k", 2000, 10_000
TABLES = [name for name, case in CASES.items() if not case.is_text]
NAMES = [*TABLES, *(name + _SAMPLED for name in TABLES if name != "credit_g")]
SIDES = ("untuned", "winner", "ensemble", "sklearn", "catboost")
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


def make_case(name: str, split: int, folder: Path, scratch: Path) -> Case:
    case = replace(CASES[name.removesuffix(_SAMPLED)], split_seed=split)
    if not name.endswith(_SAMPLED):
        return case
    table = pd.read_csv(folder / case.file, dtype=str, keep_default_na=False)
    table = table.sample(frac=1, random_state=split)
    table[:_SAMPLE_ROWS].to_csv(sample := scratch / "sample.csv", index=False)
    table[_SAMPLE_ROWS:][:_TEST_ROWS].to_csv(others := scratch / "others.csv", index=False)
    return replace(case, file=str(sample), test_file=str(others))


def score_catboost(case: Case, folder: Path) -> float:
    (x, y), (x_test, y_test) = peer_data(case, folder)
    categories = list(x.select_dtypes("category"))
    x, x_test = (
        part.assign(**{name: part[name].cat.codes for name in categories}) for part in (x, x_test)
    )
    kind = catboost.CatBoostRegressor if case.metric == "rmse" else catboost.CatBoostClassifier
    model = kind(cat_features=categories, verbose=False, allow_writing_files=False)
    return score(case, model.fit(x, y), x_test, y_test)


def measure(case: Case, folder: Path, home: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Each side's test error, and what the search took."""
    words = ["-m", *case.words(folder), f"home={home}", "id=search", *overrides]
    started = time.perf_counter()
    cpu, searched = cpu_seconds_of([*_COMMAND, *words]), time.perf_counter()
    name = output_of([*_COMMAND, "ensemble", "search", "--home", str(home)]).strip()
    ended = time.perf_counter()
    sweep, mean = SweepFolder(home / "table/search"), Folder(home / "table" / name)
    metrics = mean.result().metrics
    scores = {
        # A run of its own, since a search's first trial may be on a fold, with more rows.
        "untuned": ours(case, folder, ["tracking.mode=offline"])[0],
        "winner": metrics[f"winner/test/{case.metric}"],
        "ensemble": metrics[f"test/{case.metric}"],
        "sklearn": statistics.mean(peer(case, folder, [0, 1, 2])),
        "catboost": score_catboost(case, folder),
    }
    return {side: case.error(value or 0.0) for side, value in scores.items()} | {
        "members": len(read_members(mean)),
        "trials": len(sweep.trial_numbers()),
        "search_seconds": round(searched - started),
        "search_cpu_seconds": round(cpu),
        "ensemble_seconds": round(ended - searched),
    }


def print_summary(lines: Sequence[dict[str, Any]]) -> None:
    """Errors over the untuned model's, as geometric means over the splits and then the tables."""
    print(f"{'':14}splits", *(f"{side:>9}" for side in SIDES[1:]))
    means = []
    for name in dict.fromkeys(line["name"] for line in lines):
        own = [line for line in lines if line["name"] == name]
        ratios = ([line[side] / line["untuned"] for line in own] for side in SIDES[1:])
        means.append(list(map(statistics.geometric_mean, ratios)))
        print(f"{name:14}{len(own):6}", *(f"{mean:9.3f}" for mean in means[-1]))
    overall = map(statistics.geometric_mean, zip(*means, strict=True))
    print(f"{'geometric mean':20}", *(f"{mean:9.3f}" for mean in overall))


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.search_and_ensemble", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--set", action="append", default=[], help="an override for the searches")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no table {unknown.pop()}")
    overrides = [f"sweep.max_minutes={arguments.minutes:g}", *arguments.set]
    folder, results, lines = arguments.folder.absolute(), arguments.results, []
    results.touch()
    done = list(map(json.loads, results.read_text().splitlines()))
    for split in arguments.splits:
        for name in arguments.names or NAMES:
            key = {"name": name, "split": split, "overrides": overrides}
            if not (line := next((one for one in done if key.items() <= one.items()), None)):
                with tempfile.TemporaryDirectory() as scratch:
                    case = make_case(name, split, folder, Path(scratch))
                    line = key | measure(case, folder, Path(scratch, "runs"), overrides)
                with results.open("a") as file:
                    print(json.dumps(line), file=file)
            print(json.dumps(line), flush=True)
            lines.append(line)
    print_summary(lines)


if __name__ == "__main__":
    main()
