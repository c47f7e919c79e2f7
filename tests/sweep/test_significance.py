from types import SimpleNamespace

import pytest
from scipy import stats

from runner.sweep.ranking import _welch_p_value


def config_with(scores):
    return SimpleNamespace(values=lambda: scores)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([0.1, 0.2], [0.4, 0.9, 1]),
        ([3.0, 1.0, 2.5], [2.0, 2.1]),
        ([1e-90, 3e-90], [5e-90, 6e-90]),
    ],
)
def test_the_p_value_is_welchs(first, second):
    size = first[0]  # SciPy's own squares of squares underflow for the smallest.
    scaled = ([score / size for score in scores] for scores in (first, second))
    expected = stats.ttest_ind(*scaled, equal_var=False).pvalue
    assert _welch_p_value(config_with(first), config_with(second)) == pytest.approx(expected)


def test_scores_without_spread_are_the_same_or_not():
    assert _welch_p_value(config_with([1.0, 1.0]), config_with([1.0, 1.0])) == 1
    assert _welch_p_value(config_with([1.0, 1.0]), config_with([2.0, 2.0])) == 0
