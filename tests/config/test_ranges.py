"""Hydra's functions of a range keep to the range's own values."""

import pytest

from runner.config.overrides import parse_overrides


def swept(text):
    return parse_overrides([f"key={text}"], sweeping=True)[0].value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sort(range(0.5,0,-0.2))", [0.1, 0.3, 0.5]),
        ("sort(range(0,5,2),reverse=true)", [4, 2, 0]),
        ("sort(sweep=range(0,1,0.3),reverse=true)", [0.9, 0.6, 0.3, 0.0]),
        ("sort(sort(range(1,8,3),reverse=true))", [1, 4, 7]),
        ("sort(range(3))", [0, 1, 2]),
        ("sort(shuffle(range(5,0,-2)))", [1, 3, 5]),
        ("sort(3,1,2)", [1, 2, 3]),
        ("int(range(0.5,5,1.5))", [0, 2, 3]),
        ("int(range(0,2,0.5))", [0, 1]),
        ("int(range(1.0,3.5))", [1, 2, 3]),
        ("float(sort(range(5,0,-2)))", [1.0, 3.0, 5.0]),
    ],
)
def test_the_values_are_the_ranges_own(text, expected):
    assert list(map(repr, swept(text))) == list(map(repr, expected))


def test_a_shuffle_is_the_same_each_time():
    values = list(swept("shuffle(range(0,1,0.1))"))
    assert values == list(swept("shuffle(range(0,1,0.1))")) != sorted(values)
    assert sorted(values) == list(swept("range(0,1,0.1)"))


def test_a_cast_keeps_the_log_scale():
    assert swept("int(tag(log,range(1,100)))").log
    assert swept("int(tag(log,interval(1,100)))").log
