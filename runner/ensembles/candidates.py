"""Moved to `launch`."""

from runner.ensembles.launch import find_candidates as candidates

__all__ = ["candidates"]
