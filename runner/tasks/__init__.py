"""Losses, metrics and pictures for each kind of target."""
