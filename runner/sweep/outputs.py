"""The files in which a sweep leaves its results for people."""

import csv
import io
import itertools
from typing import Any

from runner.config.config import Config
from runner.config.overrides import plain
from runner.config.tree import to_yaml
from runner.sweep.trial_table import Ledger
from runner.utils.redaction import redact_values

_NOT_FOR_A_PRESET = ("id", "name", "home", "tracking", "choices", "pinned")
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def trial_records(ledger: Ledger) -> list[dict[str, Any]]:
    tested = dict.fromkeys(name for trial in ledger.trials for name in trial.tested)
    metrics = [objective.metric for objective in ledger.objectives]
    return [
        {
            "trial": trial.number,
            "status": str(trial.status),
            **{key: trial.candidate.point.get(key) for key in ledger.plan.varied},
            **trial.repeat.settings,
            **dict(itertools.zip_longest(metrics, trial.scores)),
            "best_step": trial.best_step,
            "step": trial.step,
            **{name: trial.tested.get(name) for name in tested},
            "weights_sha256": trial.weights_sha256,
            "reason": trial.reason,
        }
        for trial in ledger.trials
    ]


def trials_csv(ledger: Ledger) -> str:
    records = redact_values(trial_records(ledger))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_cell, record) for record in records[:1])
    writer.writerows(map(_cell, record.values()) for record in records)
    return text.getvalue()


def _cell(value: Any) -> str:
    """A spreadsheet would run some text as a formula. After an apostrophe it stays text."""
    if isinstance(value, str) and value.startswith(_STARTS_A_FORMULA):
        return f"'{value}"
    return "" if value is None else plain(value)


def preset(config: Config, ref: str) -> str:
    choices = config.tree["choices"].items()
    defaults = [
        {f"override /{group}": option}
        for group, option in choices
        if option and group != "experiment"
    ]
    settings = {key: value for key, value in config.tree.items() if key not in _NOT_FOR_A_PRESET}
    return (
        "# @package _global_\n"
        f"# The settings of {ref}. Copied to conf/experiment/NAME.yaml, they are experiment=NAME.\n"
        + to_yaml({"defaults": defaults} | settings)
    )
