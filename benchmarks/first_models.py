"""`experiment=table`, untuned, beside scikit-learn on the same rows.

    python -m benchmarks.first_models FOLDER [NAME ...] [--seeds 0 1 2] [--set KEY=VALUE]

The peer is `HistGradientBoosting` with its defaults or, for text, TF-IDF of words and pairs under
a logistic regression. benchmarks/README.md lists the files that FOLDER must hold.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn import ensemble, metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from runner.config.settings import Target
from runner.config.targets import instantiate
from runner.config.tree import from_yaml
from runner.core.source import Context
from runner.datasets.arrays import ArraySource

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Case:
    file: str
    target: str
    metric: str
    test_file: str | None = None
    drop: Sequence[str] = ()
    is_text: bool = False
    split_seed: int = 0

    def settings(self, folder: Path) -> dict[str, Any]:
        given: dict[str, Any] = {
            "path": str(folder / self.file),
            "target": self.target,
            "drop": list(self.drop),
        }
        given["split_seed"] = self.split_seed
        return given | {"test_path": str(folder / self.test_file)} if self.test_file else given

    def words(self, folder: Path) -> list[str]:
        settings = self.settings(folder) | {"drop": f"[{','.join(self.drop)}]"}
        return ["experiment=table", *(f"data.{key}={value}" for key, value in settings.items())]

    def error(self, score: float) -> float:
        return score if self.metric == "rmse" else 1 - score


CASES = {
    "adult": Case("adult_train.csv", "income", "auc", "adult_test.csv"),
    "credit_g": Case("credit_g.csv", "class", "auc"),
    "telco": Case("telco_churn.csv", "Churn", "auc"),
    "diamonds": Case("diamonds.csv", "price", "rmse"),
    "bike": Case("bike_sharing_hour.csv", "cnt", "rmse", drop=["casual", "registered"]),
    "banking77": Case(
        "banking77_train.csv", "category", "accuracy", "banking77_test.csv", is_text=True
    ),
    "clothing": Case(
        "clothing_reviews.csv", "Recommended IND", "auc", drop=["Rating"], is_text=True
    ),
}


def ours(case: Case, folder: Path, overrides: Sequence[str]) -> tuple[float, float, float]:
    """The test score, and the whole command's seconds on the clock and of CPU time."""
    with tempfile.TemporaryDirectory() as home:
        words = [*case.words(folder), f"home={home}", *overrides]
        started, cpu = time.perf_counter(), _cpu_of_children()
        done = subprocess.run(
            [sys.executable, ROOT / "run.py", *words], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(next(Path(home).glob("*/*/result.json")).read_text())
    tested = result["metrics"][f"test/{case.metric}"]
    return tested, time.perf_counter() - started, _cpu_of_children() - cpu


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peer_data(case: Case, folder: Path) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The inputs and targets to train and to test on: the rows and columns that our run uses."""
    settings = from_yaml((ROOT / "conf/data/csv.yaml").read_text()) | case.settings(folder)
    source: ArraySource = instantiate(
        "data", Target(**settings), context=Context(embeds_columns=True)
    )
    files = filter(None, [case.file, case.test_file])
    table = pd.concat([pd.read_csv(folder / file, na_values=["?", " "]) for file in files])
    assert source.encoding
    assert len(table) == sum(map(len, source.rows.values()))
    kinds = {column["name"]: column["kind"] for column in source.encoding["columns"]}
    x, y = _texts(table, kinds) if case.is_text else _columns(table, kinds), table[case.target]
    train, test = source.rows["train"], source.rows["test"]
    return (x.iloc[train], y.iloc[train]), (x.iloc[test], y.iloc[test])


def peer(case: Case, folder: Path, seeds: Sequence[int]) -> list[float]:
    """The test score for each seed."""
    train, test = peer_data(case, folder)
    seeds = seeds[:1] if case.is_text else seeds  # A linear model has no seed.
    return [score(case, _model(case, seed).fit(*train), *test) for seed in seeds]


def _texts(table: pd.DataFrame, kinds: dict[str, str]) -> Any:
    names = [name for name, kind in kinds.items() if kind == "text"]
    return (table[names].fillna("") + " ").sum(axis=1)


def _columns(table: pd.DataFrame, kinds: dict[str, str]) -> Any:
    def convert_column(column: Any) -> Any:
        if kinds[column.name] == "date":
            return pd.to_datetime(column, format="mixed").astype("int64")
        return column.astype("category" if kinds[column.name] == "category" else float)

    return table[list(kinds)].apply(convert_column)


def _model(case: Case, seed: int) -> Any:
    if case.is_text:
        terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        return make_pipeline(terms, LogisticRegression(C=10, max_iter=1000))
    if case.metric == "rmse":
        return ensemble.HistGradientBoostingRegressor(random_state=seed)
    return ensemble.HistGradientBoostingClassifier(random_state=seed)


def score(case: Case, model: Any, x: Any, y: Any) -> float:
    if case.metric == "auc":
        return float(metrics.roc_auc_score(y, model.predict_proba(x)[:, 1]))
    metric = metrics.root_mean_squared_error if case.metric == "rmse" else metrics.accuracy_score
    return float(metric(y, model.predict(x)))


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.first_models", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="an override for our runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CASES.keys():
        parser.error(f"there is no table {unknown.pop()}")
    ratios = []
    for name in arguments.names or CASES:
        case, folder = CASES[name], arguments.folder.absolute()
        theirs = statistics.mean(peer(case, folder, arguments.seeds))
        runs = [ours(case, folder, [f"seed={seed}", *arguments.set]) for seed in arguments.seeds]
        scores, seconds, cpu = zip(*runs, strict=True)
        ratio = case.error(statistics.mean(scores)) / case.error(theirs)
        if not case.is_text:
            ratios.append(ratio)
        print(
            f"{name:10} {case.metric:8} ours {statistics.mean(scores):.4f} "
            f"({', '.join(f'{score:.4f}' for score in scores)}), peer {theirs:.4f}, "
            f"ratio of errors {ratio:.3f}, at most {max(seconds):.0f} s ({max(cpu):.0f} of CPU)",
            flush=True,
        )
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
