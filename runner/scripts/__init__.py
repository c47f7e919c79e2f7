"""A training script that was never edited: reading its settings, and running it as Python would."""
