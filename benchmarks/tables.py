"""Reading tables, beside `pandas.read_csv` with the dates parsed: time and peak memory.

    python -m benchmarks.tables [--scale 0.1] [NAME ...]

Each measurement has a process of its own and an empty cache. Times leave out the imports, but for
`predict`, which is the whole command. Memory is the whole process's.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
Figures = dict[str, float]


def mixed(rows: int) -> pd.DataFrame:
    """Eight columns of decimals, four of whole numbers, five of categories, two of dates."""
    random = np.random.default_rng(0)
    table: dict[str, Any] = {f"x{i}": random.normal(50, 20, rows).round(3) for i in range(8)}
    table["x0"][::17] = np.nan
    table |= {f"n{i}": random.integers(10 ** (i + 1), size=rows) for i in range(4)}
    table |= {f"c{i}": _categories(random, rows, 4 * i + 3) for i in range(5)}
    table["date_day"] = np.datetime64("2015-01-01") + random.integers(3000, size=rows)
    table["date_time"] = np.datetime64("2015-01-01T00:00:00") + random.integers(10**8, size=rows)
    return pd.DataFrame(table | {"y": _categories(random, rows, 3)})


def wide(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, 4999)).round(4)).add_prefix("x")
    return table.assign(y=_categories(random, rows, 3))


def categorical(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    table = {f"c{i}": _categories(random, rows, 250) for i in range(30)}
    return pd.DataFrame(table | {"y": _categories(random, rows, 3)})


def _categories(random: np.random.Generator, rows: int, count: int) -> Any:
    return np.array([f"kind_{i}" for i in range(count)], object)[random.integers(count, size=rows)]


TABLES: dict[str, tuple[Callable[[int], pd.DataFrame], int]] = {
    "tenth": (mixed, 100_000),
    "mixed": (mixed, 1_000_000),
    "wide": (wide, 2000),
    "categorical": (categorical, 100_000),
}


def _peak_megabytes() -> float:
    """`ru_maxrss` would begin at the parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _measure_here(reader: str, file: str) -> None:
    read: Callable[[], object]
    if reader == "pandas":
        with open(file) as stream:
            dates = [name for name in stream.readline().split(",") if name.startswith("date")]
        read = partial(pd.read_csv, file, parse_dates=dates)
    else:
        from runner.config.settings import Target
        from runner.config.targets import instantiate, locate
        from runner.config.tree import from_yaml
        from runner.core.source import Context

        shipped = from_yaml((ROOT / "conf/data/csv.yaml").read_text())
        data = Target(**shipped | {"path": file, "target": "y"})
        locate("data", data.target)

        def read() -> object:
            source = instantiate("data", data, context=Context())
            return source.stream(step=0, batch_size=256, seed=0).take(1)

    wall, cpu = time.perf_counter(), time.process_time()
    read()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(json.dumps({"seconds": wall, "CPU seconds": cpu, "MB": _peak_megabytes()}))


def _run(*words: object, folder: Path) -> str:
    env = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def _measure(reader: str, file: Path) -> Figures:
    words = ("-m", "benchmarks.tables", "--measure", reader, file)
    return dict(json.loads(_run(*words, folder=file.parent)))


def _predict(file: Path) -> Figures:
    pd.read_csv(file, nrows=2000).to_csv(file.with_name("few.csv"), index=False)
    data = ("data=csv", "data.path=few.csv", "data.target=y")
    _run(ROOT / "run.py", *data, "train.steps=20", "tracking.mode=offline", folder=file.parent)
    wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _run(ROOT / "run.py", "predict", "last", file, "--output", "out.csv", folder=file.parent)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    return {"seconds": time.perf_counter() - wall, "CPU seconds": cpu}


def _show(label: str, ours: Figures, other: Figures) -> None:
    parts = (f"{ours[k]:.2f} / {other[k]:.2f} {k} = {ours[k] / other[k]:.1f}" for k in ours)
    print(f"{label:<32}{';  '.join(parts)}", flush=True)


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.tables", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TABLES)}, predict (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the number of rows")
    parser.add_argument("--measure", nargs=2, metavar=("READER", "FILE"), help="one reading only")
    arguments = parser.parse_args()
    if arguments.measure:
        return _measure_here(*arguments.measure)
    wanted, results = arguments.names or [*TABLES, "predict"], {}
    for name, (make, rows) in TABLES.items():
        predicts = name == "mixed" and "predict" in wanted
        if name not in wanted and not predicts:
            continue
        with tempfile.TemporaryDirectory() as folder:
            make(int(rows * arguments.scale)).to_csv(file := Path(folder, "t.csv"), index=False)
            pandas, results[name] = _measure("pandas", file), _measure("trialrun", file)
            _show(f"{name} / pandas", results[name], pandas)
            _show(f"{name}, cached / pandas", _measure("trialrun", file), pandas)
            if predicts:
                _show("predict / pandas", _predict(file), pandas)
    if {"mixed", "tenth"} <= results.keys():
        _show("mixed / tenth", results["mixed"], results["tenth"])
    return None


if __name__ == "__main__":
    main()
