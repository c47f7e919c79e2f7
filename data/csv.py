from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Unpack

import numpy as np
import pandas as pd

from runner.core.constraints import Name, Names, Paths
from runner.core.source import Array, Batch, Context
from runner.datasets.arrays import ArraySource, digest_of
from runner.datasets.learned_columns import kind_of, learn, mixed_kinds, respelt, why_unusable
from runner.datasets.paths import data_files
from runner.datasets.splits import Splitting, read_parts, sizes_within, split_rows, strata_of
from runner.datasets.targets import Targets
from runner.errors import ConfigError, DataError
from runner.serving.cells import is_day_first, texts
from runner.serving.columns import Column, Kind, encode, values_in
from runner.serving.tables import Reading, Table, folded, read_table
from runner.utils.buffers import taken
from runner.utils.terminal import counted

_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
_MOST_NAMES_SHOWN = 30


def csv(
    context: Context,
    *,
    path: Paths,
    target: Names,
    drop: Names,
    categories: Names,
    numbers: Names,
    weight: Name | None,
    group: Name | None,
    time: Name | None,
    val_path: Paths | None,
    test_path: Paths | None,
    missing: Names,
    encoding: str | None,
    decimal: Literal["point", "comma"] | None,
    day_first: bool | None,
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """A table of numbers, dates and categories, from CSV, TSV or Parquet files."""
    mark: Literal[".", ","] | None = decimal and ("." if decimal == "point" else ",")
    reading = Reading(encoding=encoding, decimal=mark, day_first=day_first, missing=missing)

    def read(paths: Sequence[Path]) -> list[Table]:
        return [read_table(file, reading, target) for file in data_files(paths, _SUFFIXES)]

    parts = context.parts(read_parts(read, path, val_path, test_path))
    sheet = _Sheet([table for tables in parts.values() for table in tables])
    if context.spec:
        numbers = []
        categories = target if context.encoding["target_is_text"] else []
    sheet.force(categories, "category")
    sheet.force(numbers, "number")
    aims = [sheet.name(each, "data.target") for each in target]
    raw = np.stack([sheet.target(each) for each in aims], axis=1)
    has_target = ~pd.isna(raw).any(axis=1)
    if not has_target.any():
        raise DataError(f"No row has a value for {' and '.join(aims)}. Check data.target.")
    if lost := len(raw) - has_target.sum():
        sheet.warnings.append(f"rows with no {' or no '.join(aims)} are left out: {lost:,}.")
    sheet.rows = np.flatnonzero(has_target)
    names = aims if len(aims) > 1 else ()
    targets = Targets.of(raw[has_target], context.wanted, names=names, known=context.spec)

    lengths = {split: sum(len(each.frame) for each in tables) for split, tables in parts.items()}
    rows = split_rows(
        sizes_within(lengths, sheet.rows),
        splitting,
        strata=strata_of(targets.values),
        groups=sheet.complete(group, "data.group", ["category"]),
        times=sheet.complete(time, "data.time", ["number", "date"]),
    )
    weights = sheet.complete(weight, "data.weight", ["number"])
    if weights is not None and (weights < 0).any():
        raise DataError(f"data.weight={weight} has values below 0. A weight is 0 or more.")

    if context.spec:
        columns = [Column(**each) for each in context.encoding["columns"]]
        inputs = np.vstack([encode(each, columns, sheet.warnings.append) for each in sheet.tables])
        inputs = inputs[sheet.rows]
    else:
        aside = [sheet.name(each, "data.drop") for each in (*drop, weight, group, time) if each]
        features = list(sheet.features({*aims, *aside}, rows["train"]))
        columns, inputs = [each for each, _ in features], np.hstack([each for _, each in features])
    arrays = {"inputs": np.ascontiguousarray(inputs), "targets": targets.values}
    if weights is not None:
        arrays["weights"] = weights.astype(np.float32)

    def fetch(rows: Array) -> Batch:
        return {name: taken(values, rows) for name, values in arrays.items()}

    digest = digest_of(*arrays.values(), *rows.values(), np.array(targets.names))
    source = ArraySource(targets.spec(inputs.shape[1:], rows["train"]), digest, rows, fetch)
    source.encoding = {
        "kind": "table",
        "columns": list(map(asdict, columns)),
        "reading": {
            "missing": missing,
            "encoding": encoding,
            "decimal": mark,
            "day_first": _day_first(sheet.tables[0], columns),
        },
        "target_is_text": raw.dtype == object,
    }
    source.notes = [f"target: {', '.join(aims)}, {targets}", *_described(columns, sheet.left_out)]
    source.warnings = sheet.warnings
    return source


@dataclass
class _Sheet:
    """The files as one table, whose columns are those of the first."""

    tables: list[Table]
    rows: Array | slice = field(default_factory=lambda: slice(None))
    """Those that are examples."""
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    _forced: dict[str, Kind] = field(default_factory=dict)

    def name(self, wanted: str, setting: str) -> str:
        return self.tables[0].column(wanted, setting)

    def force(self, names: Sequence[str], kind: Kind) -> None:
        setting = "data.numbers" if kind == "number" else "data.categories"
        self._forced |= {self.name(each, setting): kind for each in names}

    def _kind(self, name: str) -> Kind:
        if name in self._forced:
            return self._forced[name]
        if (kind := kind_of(self.tables[0], name)) == "category":
            self.warnings += mixed_kinds(self.tables[0], name)
        return kind

    def _values(self, name: str, kind: Kind) -> pd.Series:
        first = self.tables[0].name
        found = [values_in(each, each.column(name, first), kind) for each in self.tables]
        return pd.concat(found, ignore_index=True).iloc[self.rows]

    def target(self, name: str) -> Array:
        if self._kind(name) == "number":
            return self._values(name, "number").to_numpy()
        values, warnings = respelt(name, self._values(name, "category"))
        self.warnings += warnings
        return values.to_numpy(object)

    def complete(self, wanted: str | None, setting: str, kinds: Sequence[Kind]) -> Array | None:
        """A column that must have a value in every row."""
        if wanted is None:
            return None
        name = self.name(wanted, setting)
        values = self._values(name, kind if (kind := self._kind(name)) in kinds else kinds[0])
        if gaps := values.isna().sum():
            raise DataError(
                f"{setting}={name} is empty in {counted(gaps, 'row')}. Fill or delete those."
            )
        return values.to_numpy()

    def features(self, aside: set[str], train: Array) -> Iterator[tuple[Column, Array]]:
        names = set(self.tables[0].frame.columns) - aside
        # Sorted, so that their order in the file changes nothing.
        for name in sorted(names, key=lambda each: (folded(each), each)):
            kind = self._kind(name)
            values = self._values(name, kind)
            seen = values.iloc[train]
            if name not in self._forced and (what := why_unusable(name, kind, seen)):
                setting = "data.numbers" if kind == "number" else "data.categories"
                self.warnings.append(
                    f"{name} looks like {what}, and is left out. {setting} keeps it."
                )
                self.left_out.append(f"{name} ({what})")
                continue
            if kind == "category":
                seen, warnings = respelt(name, seen)
                self.warnings += warnings
            if column := learn(name, kind, seen):
                yield column, column.encode(values)
            else:
                self.left_out.append(f"{name} (never varies)")
        if len(self.left_out) == len(names):
            raise ConfigError(
                f"{self.tables[0].name} has no column left to learn from. Left out: "
                f"{', '.join([*self.left_out, *sorted(aside)])}."
            )


def _day_first(table: Table, columns: Sequence[Column]) -> bool | None:
    names = (table.column(each.name, "the model") for each in columns if each.kind == "date")
    orders = {is_day_first(table, each, texts(table, each)) for each in names} - {None}
    return orders.pop() if len(orders) == 1 else None


def _described(columns: Sequence[Column], left_out: list[str]) -> Iterator[str]:
    def of(kind: Kind) -> list[str]:
        return [
            each.name + (f" ({len(each.categories)})" if each.categories else "")
            for each in columns
            if each.kind == kind
        ]

    gaps = [each.name for each in columns if each.has_gaps]
    lists = {"numbers": of("number"), "dates": of("date"), "categories": of("category")}
    for heading, names in (lists | {"with gaps": gaps, "left out": left_out}).items():
        more = f" and {len(names) - _MOST_NAMES_SHOWN} more" * (len(names) > _MOST_NAMES_SHOWN)
        if names:
            yield f"{heading}: {', '.join(names[:_MOST_NAMES_SHOWN])}{more}"
