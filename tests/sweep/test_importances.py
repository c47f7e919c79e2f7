"""Importances agree with the plots of the objective against each setting."""

import itertools

import numpy as np
import pytest

from runner.sweep.report import main_effects


def test_in_a_grid_they_are_the_shares_of_the_variance():
    grid = itertools.product([1, 2, 3], ["a", "b"], [0, 1])
    scored = [({"x": x, "y": y, "z": z}, 10 + x + (y == "a")) for x, y, z in grid]
    total = np.var([1, 2, 3]) + np.var([0, 1])
    found = main_effects(scored, ["z", "y", "x"], is_grid=True)
    assert list(found) == ["x", "y", "z"]
    assert found == pytest.approx({"x": np.var([1, 2, 3]) / total, "y": 0.25 / total, "z": 0})


def test_in_a_search_a_valley_counts_and_noise_does_not():
    draws = np.random.default_rng(0).random((60, 2)).tolist()
    scored = [({"lr": 10 ** (-4 * a), "noise": b}, 1 + (a - 0.5) ** 2) for a, b in draws]
    assert main_effects(scored, ["noise", "lr"], is_grid=False)["lr"] > 0.85


def test_without_any_effect_there_are_none():
    scored = [({"x": x, "y": y}, 1.0) for x in (0, 1) for y in (0, 1)]
    assert main_effects(scored, ["x", "y"], is_grid=True) == {}
