"""A script as a run, in which each call of `fit` is a stage."""
