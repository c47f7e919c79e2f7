"""Stored settings from elsewhere import nothing and read no variable, unless they are trusted."""

import pytest

from runner.artifacts.loading import Trained
from runner.artifacts.scoring import Evaluator
from runner.config.stored import foreign_code
from runner.errors import ConfigError
from runner.serving.signature import Signature

DATA = [
    {"env": "mine:E's-v0"},
    {"env": ["mine:E-v0"]},
    {"env": "${data.options.a}", "options": {"a": "mine:E-v0"}},
    {"path": "${oc.env:NAME}.csv"},
    {"path": "${data.sep}{oc.env:NAME}.csv", "sep": "$"},
]


@pytest.mark.parametrize("data", DATA)
def test_a_file_with_such_data_is_not_scored(data):
    settings = {"data": {"_target_": "runner.data.csv.csv"} | data, "task": {}}
    signature = Signature(inputs={}, outputs={}, classes=[], settings=settings)
    with pytest.raises(ConfigError, match="--trust"):
        Evaluator.of(Trained(signature))


@pytest.mark.parametrize(
    "stored",
    [
        *({"data": data} for data in DATA),
        {"name": "mine.loss", "task": {"loss": "${name}"}},
        {"fixed": [{"++data.env": "mine:E-v0"}]},
        {"axes": [{"key": "+data.env", "dimension": {"values": ["CartPole-v1", "mine:E-v0"]}}]},
        {"axes": [{"key": "task", "dimension": {"values": [{"loss": "mine.loss"}]}}]},
        {"pinned": {"earlier_defaults": {"data.env": "mine:E-v0"}}},
    ],
)
def test_such_a_config_or_plan_is_foreign(stored):
    assert foreign_code([stored])


def test_colons_elsewhere_and_the_settings_that_a_fetch_replaces_are_not():
    config = {
        "data": {"env": "CartPole-v1", "path": "c:/t.csv"},
        "tracking": {"uri": "${oc.env:MLFLOW_TRACKING_URI}"},
    }
    assert foreign_code([config, {"bases": [config]}]) == []
