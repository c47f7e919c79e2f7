"""Links that open MLflow's runs table with useful columns. Left alone, it shows none."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from runner.config.objective import Objective
from runner.config.overrides import spell
from runner.config.tree import Tree
from runner.store.folder import Folder, SweepFolder
from runner.store.result import Result
from runner.tracking.description import PARENT_TAG, safe_key
from runner.tracking.mirror import Mirror
from runner.tracking.store import experiment_id

_MOST_SETTINGS = 8


def experiment_view(mirror: Mirror, members: Sequence[tuple[Folder, Result]]) -> str:
    """The runs of one experiment, with the settings in which they differ."""
    newest = members[-1][1]
    experiment = experiment_id(mirror.client, mirror.address, newest.name)
    settings = _differing([folder.provenance().parameters for folder, _ in members])
    metrics = dict.fromkeys(name for _, result in members for name in result.metrics)
    tested = [name for name in metrics if name.startswith("test/")]
    return _save_view(mirror, experiment, "trialrun", newest.objective, settings, tested)


def sweep_view(mirror: Mirror, folder: SweepFolder) -> str:
    """The trials of one sweep, with what varied."""
    parent, config = mirror.sync(folder, revive=False), folder.config()
    search = f"tags.`{PARENT_TAG}` = '{parent.id}'"
    settings, objective = list(config.tree["sweep"]["space"]), folder.result().objective
    return _save_view(mirror, parent.experiment, parent.id, objective, settings, search=search)


def _differing(parameters: Sequence[Tree]) -> list[str]:
    """The settings that take several values. One that some runs lack shows by its group."""
    values = defaultdict(set)
    for settings in parameters:
        for key, value in settings.items():
            values[key].add(spell(value))
    return [key for key in values if len(values[key]) > 1 and not key.endswith("_target_")]


def _save_view(
    mirror: Mirror,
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
    mirror.client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={key}"
