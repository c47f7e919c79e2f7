"""A table's rows as a person would look them up."""

import numpy as np
import pandas as pd

from runner.core.source import Array
from runner.workloads.tables.cells import Coded
from runner.workloads.tables.parsed import ParsedTable


def shown_rows(table: ParsedTable, examples: Array, indices: Array) -> list[dict[str, str]]:
    """For each of these examples, its `line` in the file and then every cell but the target's."""
    shown = []
    for row in examples[indices]:
        file, line = table.where(row)
        cells = {
            name: _cell(table, name, row) for name in table.schema if name not in table.targets
        }
        if "line" in cells:
            cells["line (column)"] = cells.pop("line")
        shown.append({"line": f"{file}:{line}" if len(table.files) > 1 else str(line)} | cells)
    return shown


def _cell(table: ParsedTable, name: str, row: int) -> str:
    values = table.values[name]
    if isinstance(values, Coded):
        return "" if (code := values.codes[row]) < 0 else str(values.names[code].as_py())
    if np.isnan(value := values[row]):
        return ""
    if table.schema[name].kind == "date":
        return str(pd.Timestamp(round(value * 86_400), unit="s")).removesuffix(" 00:00:00")
    return f"{value:.10g}"
