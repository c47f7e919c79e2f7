"""Comparing runs, explaining a model, finding why a run diverged, and the pages that show it."""
