"""Forecasts: time series from tables, their windows, and their future values."""

from pathlib import Path
from typing import Any

from runner.core.workload import Workload

WORKLOAD = Workload(
    tasks={"future": "runner.workloads.forecasts.task.Forecast"},
    encoders={"series": "runner.workloads.forecasts.encoder.SeriesEncoder"},
    decoders={"future": "runner.workloads.forecasts.encoder.FutureDecoder"},
    other_data={"series": "runner.workloads.forecasts.replace_path"},
    early_sources=["runner.data.series.series"],
)


def replace_path(trained: dict[str, Any], path: Path) -> dict[str, Any]:
    """The groups and the times stay, since they are what makes the rows into series."""
    return trained | {"path": str(path)}
