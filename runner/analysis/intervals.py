"""Moved to `comparison`."""

from runner.analysis.comparison import CONFIDENCE, Jackknife
from runner.analysis.comparison import ConfidenceInterval as Interval

__all__ = ["CONFIDENCE", "Interval", "Jackknife"]
