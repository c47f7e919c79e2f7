"""Moved to `pages`."""

from runner.analysis.pages import Curves
from runner.analysis.pages import overlay_curves as overlaid

__all__ = ["Curves", "overlaid"]
