"""`data=series`: time series in a table."""

from runner.workloads.forecasts.source import series

__all__ = ["series"]
