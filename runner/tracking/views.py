"""Links that open MLflow's runs table with useful columns. Left alone, it shows none."""

import json
from collections.abc import Iterable, Sequence

from mlflow import MlflowClient

from runner.config.objective import Objective
from runner.config.overrides import spell
from runner.config.tree import Tree
from runner.tracking.description import safe_key

_MOST_SETTINGS = 8


def differing_settings(parameters: Sequence[Tree]) -> list[str]:
    """The settings in which runs differ. One that only some runs have is told by its group."""
    keys = dict.fromkeys(key for each in parameters for key in each if not key.endswith("_target_"))
    return [
        key for key in keys if len({spell(each[key]) for each in parameters if key in each}) > 1
    ]


def save_view(
    client: MlflowClient,
    experiment: str,
    key: str,
    objective: Objective,
    settings: Sequence[str],
    more_metrics: Iterable[str] = (),
    search: str = "",
) -> str:
    """Store a table sorted by the objective, and return the part of its link after the host."""
    best = f"metrics.`{safe_key(f'best/{objective.metric}')}`"
    view = {
        "selectedColumns": [
            "attributes.`Models`",
            "tags.`trialrun.status`",
            best,
            *(f"metrics.`{safe_key(name)}`" for name in more_metrics),
            *(f"params.`{safe_key(name)}`" for name in settings[:_MOST_SETTINGS]),
        ],
        "orderByKey": best,
        "orderByAsc": objective.mode == "min",
        "searchFilter": search,
    }
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={key}"
